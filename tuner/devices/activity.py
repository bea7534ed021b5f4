"""How busy a GPU is. Reading it starts no process and creates no GPU context."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import psutil

from tuner.core.target import Device
from tuner.devices import environment, files, kfd

T = TypeVar("T")

STICKS_AT_100 = "gfx12"  # the AMD chips whose utilization can read 100% for good while idle
_INTEGRATED = ("gfx902", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103", "gfx115")


@dataclass(frozen=True)
class Activity:
    """None means unknown, never idle or empty."""

    utilization: float | None = None  # the share of recent time with a kernel running, 0 to 1
    free_bytes: int | None = None
    total_bytes: int | None = None
    # Bytes held by PID, 0 if not told. Inside a container the PIDs may be the host's.
    processes: dict[int, int] | None = None


class Monitor:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._read: Callable[[], Activity] | None = None

    def read(self) -> Activity:
        """Never raises. A card that could not be reached is looked for again the next time."""
        vendor = self._device.target.vendor
        if vendor == "cpu":
            return Activity()
        try:
            if self._read is None:
                reader = _SysfsReader if vendor == "amd" else _NvmlReader
                self._read = reader(self._device.identity).read
            return self._read()
        except Exception:
            self._read = None
            return Activity()


class _NvmlReader:
    def __init__(self, identity: str) -> None:
        self._nvml = _started_nvml()
        self._handle = self._find(identity)

    def _find(self, identity: str) -> Any:
        nvml = self._nvml
        with suppress(nvml.NVMLError):
            return nvml.nvmlDeviceGetHandleByUUID(identity)
        # That search can stop at another card, which this container may not open.
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                if nvml.nvmlDeviceGetUUID(handle) == identity:
                    return handle
        raise LookupError(identity)

    def read(self) -> Activity:
        nvml = self._nvml
        rates = self._optional(nvml.nvmlDeviceGetUtilizationRates)
        memory = self._optional(nvml.nvmlDeviceGetMemoryInfo)
        running = self._optional(nvml.nvmlDeviceGetComputeRunningProcesses)
        processes: dict[int, int] = {}
        for process in running or []:
            # Some sandboxes give every process the same PID.
            processes[process.pid] = processes.get(process.pid, 0) + (process.usedGpuMemory or 0)
        return Activity(
            utilization=_share(rates.gpu) if rates else None,
            free_bytes=memory.free if memory else None,
            total_bytes=memory.total if memory else None,
            processes=None if running is None else processes,
        )

    def _optional(self, call: Callable[[Any], T]) -> T | None:
        try:
            return call(self._handle)
        except self._nvml.NVMLError:
            return None


class _SysfsReader:
    def __init__(self, identity: str) -> None:
        sysfs = environment.sysfs()
        cards = kfd.cards(sysfs)
        card = next(card for card in cards if card.identity == identity)
        self._arch = card.arch
        self._pci = kfd.pci_folder(sysfs, card)
        self._node = kfd.node_folder(sysfs, card.node)
        self._proc = sysfs / kfd.DRIVER / "proc"
        self._gpu_id = files.number(self._node / "gpu_id")
        # A container that was given one partition does not see the others.
        mode = files.text(self._pci / "current_compute_partition")
        siblings = sum(kfd.pci_folder(sysfs, other) == self._pci for other in cards)
        self._is_partition = siblings > 1 or mode in ("DPX", "TPX", "QPX", "CPX")

    def read(self) -> Activity:
        processes = self._processes()
        if self._is_partition:
            # The graphics driver's figures are for the whole card.
            total = files.properties(self._node / "mem_banks/0/properties").get("size_in_bytes")
            used = None if processes is None else sum(processes.values())
            return Activity(None, _free(total, used), total, processes)
        total, used = self._memory("vram")
        free = _free(total, used)
        if self._arch.startswith(_INTEGRATED):
            # The driver allocates from system memory if that pool is the larger one.
            gtt_total, gtt_used = self._memory("gtt")
            if (gtt_total or 0) > (total or 0):
                total, free = gtt_total, _free(gtt_total, gtt_used)
                # GTT is a limit and no reservation: the CPU may hold what the GPU does not.
                free = free and min(free, psutil.virtual_memory().available)
        return Activity(self._utilization(), free, total, processes)

    def _utilization(self) -> float | None:
        busy = files.number(self._pci / "gpu_busy_percent")
        suspect = busy == 100 and self._arch.startswith(STICKS_AT_100)  # real work moves memory
        if busy is None or (suspect and not files.number(self._pci / "mem_busy_percent")):
            return None
        return _share(busy)

    def _memory(self, pool: str) -> tuple[int | None, int | None]:
        return (
            files.number(self._pci / f"mem_info_{pool}_total"),
            files.number(self._pci / f"mem_info_{pool}_used"),
        )

    def _processes(self) -> dict[int, int] | None:
        if self._gpu_id is None or not self._proc.is_dir():
            return None
        # Every process has a file for every card, also for those that it does not use.
        held = {
            pid: files.number(self._proc / str(pid) / f"vram_{self._gpu_id}")
            for pid in files.numbered(self._proc)
        }
        return {pid: size for pid, size in held.items() if size}


@cache
def _started_nvml() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _share(percent: int) -> float | None:
    return percent / 100 if percent <= 100 else None


def _free(total: int | None, used: int | None) -> int | None:
    return None if total is None or used is None else max(total - used, 0)
