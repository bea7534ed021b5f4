"""The doctor's checks of packages, drivers and variables. None of them imports torch."""

import os
import shutil
from collections.abc import Iterator
from importlib import metadata
from typing import Literal, NamedTuple

from tuner.core.build import NO_TRITON, triton_build
from tuner.devices import amd, child, environment, installed, kfd, nvidia
from tuner.devices.findings import Findings

_SUPPORTED_TRITON = ("3.6.", "3.7.", "3.8.", "3.9.")
_PLATFORMS = {"amd": "ROCm", "nvidia": "CUDA", "cpu": "the CPU only"}


class Finding(NamedTuple):
    check: str
    level: Literal["ok", "warning", "problem"]
    found: str
    remedy: str | None = None


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def check_all(survey: Findings) -> Iterator[Finding]:
    yield from check_devices(survey)
    yield from check_torch(survey)
    yield from check_triton()
    yield from check_amdsmi()
    yield from check_overrides()


def check_torch(survey: Findings) -> Iterator[Finding]:
    built_for, needed = installed.torch_vendor(), survey.devices[0].target.vendor
    if needed == "cpu" and built_for == "amd" and nvidia.probe().devices:
        needed = "nvidia"
    found = f"torch {version_of('torch')} is built for {_PLATFORMS[built_for]}"
    if version_of("torch") is None:
        yield Finding("torch", "problem", "torch is not installed", "install it for your GPU")
    elif needed in ("cpu", built_for):
        yield Finding("torch", "ok", found)
    else:
        remedy = f"install the {_PLATFORMS[needed]} build of torch in its place"
        yield Finding("torch", "problem", f"{found}, but the GPU is {needed.upper()}'s", remedy)


def check_triton() -> Iterator[Finding]:
    build = triton_build()
    providers = [part.partition("-")[0] for part in _providers(build)]
    if build == NO_TRITON:
        remedy = "a GPU build of torch brings it; for a CPU build, pip install triton"
        yield Finding("triton", "problem", "Triton is not installed", remedy)
    elif len(providers) > 1:
        remedy = (
            f"pip uninstall {' '.join(providers)}, then install only the one that torch requires"
        )
        yield Finding("triton", "problem", f"{build} have overwritten each other's files", remedy)
    elif not build.partition("-")[2].startswith(_SUPPORTED_TRITON):
        remedy = "install a torch whose Triton is 3.6 to 3.9"
        yield Finding("triton", "warning", f"{build} is not a supported version", remedy)
    else:
        yield Finding("triton", "ok", build)
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        found = "Triton needs a C compiler to launch on a GPU, and there is none"
        yield Finding("compiler", "warning", found, "install gcc, or set CC")


def check_devices(survey: Findings) -> Iterator[Finding]:
    cards = kfd.cards(environment.sysfs())
    if closed := [card for card in cards if not amd.can_open(card)]:
        found = f"{len(closed)} of {len(cards)} AMD GPUs cannot be opened through {amd.DEV}/kfd"
        remedy = (
            "join the groups render and video, and log in again; "
            "give a container --device /dev/kfd --device /dev/dri"
        )
        yield Finding("kfd", "problem" if len(closed) == len(cards) else "warning", found, remedy)
    for problem in survey.problems:
        if "amdsmi" not in problem and "/kfd" not in problem:  # those have checks of their own
            yield Finding(
                "devices", "warning", problem, "check that the driver's own tool sees the GPU"
            )
    if survey.source == "none":
        remedy = "if there is one, check its driver and the *_VISIBLE_DEVICES variables"
        yield Finding("devices", "warning", "no GPU was found", remedy)
    else:
        targets = ", ".join(str(device.target) for device in survey.devices)
        yield Finding("devices", "ok", f"{targets}, through {survey.source}")


def check_amdsmi() -> Iterator[Finding]:
    if not installed.has_amdsmi():
        return
    try:
        yield Finding("amdsmi", "ok", f"it lists {len(child.ask('amdsmi'))} GPUs")
    except child.ProbeFailed as error:
        remedy = "pip uninstall amdsmi, then pip install $ROCM_PATH/share/amd_smi"
        # ROCm's torch imports it, and survives only its absence.
        level = "problem" if installed.torch_vendor() == "amd" else "warning"
        found = f"amdsmi does not match the installed ROCm: {error}"
        yield Finding("amdsmi", level, found, remedy)  # type: ignore[arg-type]


def check_overrides() -> Iterator[Finding]:
    for name, value in sorted(os.environ.items()):
        if value and name.startswith((environment.ARCH_OVERRIDE, "TRITON_OVERRIDE_ARCH")):
            found = f"{name}={value} makes kernels compile for another architecture"
            remedy = (
                "unset it if torch supports the card; else give the daemon and the server the same"
            )
            yield Finding("override", "warning", found, remedy)


def _providers(build: str) -> list[str]:
    """A local version has a plus too, as in triton_rocm-3.6.0+git1a2b."""
    return [part for part in build.split("+") if "triton" in part.partition("-")[0]]
