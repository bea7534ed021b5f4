"""Zeroed int32 counters for launches that leave them zeroed, so that no launch has to clear them.

Two launches may share counters only if they cannot overlap. Eager launches on one stream cannot.
A graph can be replayed on any stream beside any other, so each captured launch owns its counters
for good: they are cut from a reserve that was zeroed before the capture began.
"""

import threading
from contextlib import suppress

import torch

from tuner.compat.torch import is_capturing

_RESERVE = 1 << 18
_MIN_PER_STREAM = 1 << 12
_ALIGNMENT = 4  # counters, so 16 bytes


class Counters:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._by_stream: dict[int, tuple[int, int]] = {}  # address, count
        self._next, self._left = 0, 0
        self._kept: list[torch.Tensor] = []
        self._lock = threading.Lock()

    def take(self, count: int, stream: int) -> tuple[int, torch.Tensor | None]:
        """An address, and the tensor to hold until the launch if the memory is not kept here."""
        if is_capturing():
            return self._take_for_graph(count)
        address, size = self._by_stream.get(stream, (0, 0))
        if size < count or self._left < _RESERVE // 2:
            with self._lock:
                if size < count:
                    size = max(2 * count, _MIN_PER_STREAM)
                    address = self._zeros(size)
                    self._by_stream[stream] = address, size
                if self._left < _RESERVE // 2:
                    self._next, self._left = self._zeros(_RESERVE), _RESERVE
        return address, None

    def _take_for_graph(self, count: int) -> tuple[int, torch.Tensor | None]:
        count += -count % _ALIGNMENT
        with self._lock:
            if count <= self._left:
                address = self._next
                self._next, self._left = address + 4 * count, self._left - count
                return address, None
        cleared_in_graph = torch.zeros(count, dtype=torch.int32, device=self._device)
        return cleared_in_graph.data_ptr(), cleared_in_graph

    def _zeros(self, count: int) -> int:
        stream = torch.cuda.current_stream(self._device)

        made: list[torch.Tensor] = []

        def allocate() -> torch.Tensor:
            return torch.zeros(count, dtype=torch.int32, device=self._device)

        def allocate_in_thread() -> None:
            with suppress(Exception):  # the caller then meets the error itself
                torch.cuda.set_device(self._device)  # a new thread would make a context on GPU 0
                with torch.cuda.stream(stream):
                    made.append(allocate())

        # The caller's own allocations may be routed into a pool that it later frees or audits,
        # as torch.compile's CUDA graphs do while they warm up. Another thread's are not.
        # An executor would take no work once the main thread has returned.
        elsewhere = threading.Thread(target=allocate_in_thread)
        with suppress(RuntimeError):  # no thread can start during `atexit`
            elsewhere.start()
            elsewhere.join()
        self._kept.append(made[0] if made else allocate())
        return self._kept[-1].data_ptr()


_by_device: dict[torch.device, Counters] = {}


def counters_on(device: torch.device) -> Counters:
    return _by_device.get(device) or _by_device.setdefault(device, Counters(device))
