"""Whether tuner's kernel replaces an engine's own, which is the incumbent, without a race."""

from collections.abc import Collection

import torch

from tuner.core.target import CPU, Target
from tuner.integrations.engines.engine import Engine
from tuner.kernels.runtime.tensors import target_of

_verdicts: dict[str, None] = {}  # as lines of the log, in order


def replaces(
    engine: Engine,
    part: str,
    incumbent: str | None,
    *,
    beaten_on: Collection[str] = (),
    is_slow_triton: bool = False,
) -> bool:
    """`incumbent` names what the engine would run, and is None if it has nothing that runs.

    `beaten_on` has the architectures on which docs/benchmarks.md shows tuner's kernel ahead of it.
    `is_slow_triton` is for a Triton kernel that tuner's portable one beats twofold on Hopper.
    """
    target = current_target()
    if part in engine.forced:
        why = f"{engine.variable} names {part}"
    elif incumbent is None:
        why = "the engine has nothing that runs"
    elif target.arch in beaten_on:
        why = f"it was measured to be faster on {target.arch}"
    elif is_slow_triton:
        why = "that is a Triton kernel, which tuner's beats twofold on Hopper"
    elif target == CPU and beaten_on:  # whose times mean nothing
        why = f"the interpreter follows {min(beaten_on)}"
    else:
        note(part, f"{incumbent} stays: no measurement on {target.arch} favours tuner's kernel")
        return False
    note(part, f"tuner's kernel {f'replaces {incumbent}' if incumbent else 'serves'}: {why}")
    return True


def current_target() -> Target:
    return target_of(f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu")


def note(part: str, verdict: str) -> None:
    _verdicts[f"{part}: {verdict}"] = None


def verdicts() -> list[str]:
    return list(_verdicts)


def forget_verdicts() -> None:
    """Once they are logged, since this process may start another engine."""
    _verdicts.clear()
