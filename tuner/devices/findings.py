"""What a probe reports."""

from dataclasses import dataclass, field

from tuner.core.target import Device


@dataclass
class Findings:
    devices: list[Device] = field(default_factory=list)
    source: str = "none"  # amdsmi, kfd, nvml, cuda or torch
    problems: list[str] = field(default_factory=list)  # one line each; absence is no problem
    complete: bool = True  # false if a visible GPU may be missing from `devices`
