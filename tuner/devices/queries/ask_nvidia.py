"""NVML's and the CUDA driver's lists of GPUs. No call made here creates a context.

Each list is None if its library is not installed or fails.
"""

import ctypes
import uuid
from collections.abc import Callable
from typing import Any

from tuner.core.errors import TunerError, summary

Rows = list[dict[str, Any]]

_STUB_LIBRARY, _NO_DEVICE = 34, 100
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76


def query() -> dict[str, Any]:
    answer: dict[str, Any] = {"problems": []}
    for name, ask in (("nvml", _ask_nvml), ("cuda", _ask_cuda)):
        try:
            answer[name] = ask()
        except Exception as error:
            answer[name] = None
            answer["problems"].append(f"{name.upper()} failed: {summary(error)}")
    return answer


def _ask_nvml() -> Rows | None:
    """Every card, whatever the mask, in PCI order. A card in MIG mode gives its instances."""
    try:
        import pynvml as nvml
    except ImportError:
        return None

    def optional(call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except nvml.NVMLError:
            return None

    def describe(handle: Any, capability: Any, **size: int | None) -> dict[str, Any]:
        identity = _text(optional(nvml.nvmlDeviceGetUUID, handle))
        name = _text(optional(nvml.nvmlDeviceGetName, handle))
        return {"uuid": identity, "name": name, "capability": capability, **size}

    try:
        nvml.nvmlInit()
    except (nvml.NVMLError_LibraryNotFound, nvml.NVMLError_DriverNotLoaded):
        return None
    rows = []
    for index in range(nvml.nvmlDeviceGetCount()):
        # A container counts cards that it may not open.
        if (card := optional(nvml.nvmlDeviceGetHandleByIndex, index)) is None:
            continue
        capability = optional(nvml.nvmlDeviceGetCudaComputeCapability, card)
        if not (optional(nvml.nvmlDeviceGetMigMode, card) or [0])[0]:
            cores = optional(nvml.nvmlDeviceGetNumGpuCores, card)
            rows.append(describe(card, capability, cores=cores))
            continue
        for slot in range(optional(nvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0):
            if (part := optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot)) is not None:
                attributes = optional(nvml.nvmlDeviceGetAttributes, part)
                units = attributes.multiprocessorCount if attributes else None
                rows.append(describe(part, capability, units=units))
    return rows


def _ask_cuda() -> Rows | None:
    """The devices that this environment leaves visible, in the order that torch gives them."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    status = driver.cuInit(0)
    if status == _STUB_LIBRARY:
        return None
    if status == _NO_DEVICE:
        return []
    _check(status, "cuInit")

    def integer(call: str, *arguments: int) -> int:
        value = ctypes.c_int()
        _check(getattr(driver, call)(ctypes.byref(value), *arguments), call)
        return value.value

    # Only the second version tells a MIG instance from its card.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
    rows = []
    for ordinal in range(integer("cuDeviceGetCount")):
        device = integer("cuDeviceGet", ordinal)
        units, major, minor = (
            integer("cuDeviceGetAttribute", attribute, device)
            for attribute in (_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        driver.cuDeviceGetName(name, len(name), device)
        _check(get_uuid(identity, device), "cuDeviceGetUuid")
        rows.append(
            {
                "uuid": str(uuid.UUID(bytes=identity.raw)),
                "name": _text(name.value),
                "capability": [major, minor],
                "units": units,
            }
        )
    return rows


def _check(status: int, call: str) -> None:
    if status:
        raise TunerError(f"{call} returned error {status}")


def _text(value: str | bytes | None) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""
