"""The doctor's real launches, each device's in a process of its own."""

from collections.abc import Iterator

from tuner.core.errors import TunerError
from tuner.core.target import CPU, Device
from tuner.daemon.process import Postponed, Worker, WorkerLost
from tuner.diagnosis.finding import Finding

_SECONDS = 120.0
_SIGNS_OF_A_MISSING_ARCH = ("invalid device function", "no kernel image", "NoBinaryForGpu")


def check_launch(device: Device) -> Iterator[Finding]:
    on_cpu, where = device.target == CPU, f"device {device.index} ({device.target})"
    environment = {**device.select, "TRITON_INTERPRET": str(int(on_cpu))}
    worker = Worker("tuner.worker.first_launch", environment=environment)
    built_for: list[str] = []
    try:
        for step in ("architectures", "torch", "triton"):
            try:
                reply = worker.call(step, _SECONDS, device="cpu" if on_cpu else "cuda")
            except (WorkerLost, Postponed, TunerError) as error:
                reply = {"failure": str(error)}
            if "failure" in reply:
                yield _diagnose(device, where, step, reply["failure"], built_for)
                return
            built_for = reply.get("architectures", built_for)
    finally:
        worker.stop()
    yield Finding("launch", "ok", f"torch and Triton both launch on {where}")


def _diagnose(device: Device, where: str, step: str, failure: str, built_for: list[str]) -> Finding:
    arch = device.target.arch
    lacking = any(sign in failure for sign in _SIGNS_OF_A_MISSING_ARCH)
    if step == "torch" and (lacking or (built_for and arch not in built_for)):
        found = f"this torch has no code for {arch}, only for {', '.join(built_for)}: {failure}"
        return Finding("launch", "problem", found, f"install a torch that is built for {arch}")
    if step == "triton":
        remedy = "install the Triton that this torch requires, and no other"
        return Finding("launch", "problem", f"Triton cannot launch on {where}: {failure}", remedy)
    remedy = "mend the other problems first; else install a torch that matches the driver"
    return Finding("launch", "problem", f"torch cannot launch on {where}: {failure}", remedy)
