"""Runs a plan on a GPU. All that does not depend on addresses is worked out once.

Compiled kernels are called directly, with addresses as integers: Triton's own launch path
would bind and specialize every argument again, which costs more than a decode kernel runs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tuner.core.target import Target
from tuner.kernels.runtime import binaries, descriptors
from tuner.kernels.runtime.counters import counters_on
from tuner.kernels.runtime.plan import (
    COUNTERS,
    ITEM_BYTES,
    Call,
    Descriptor,
    Launch,
    Operand,
    Plan,
    Pointer,
)
from tuner.kernels.runtime.tensors import allocator

_SCRATCH_ALIGNMENT = 256
_STREAM = 3  # the position of the stream among a compiled kernel's launch arguments

_loaded: dict[tuple[str, int], Any] = {}


class _Step(NamedTuple):
    run: Any
    arguments: list[Any]
    pointers: list[tuple[int, int, int]]  # position in arguments, slot, offset in bytes
    descriptors: list[tuple[int, int, int, Callable[[int], Any]]]


class Launcher:
    """Called with the tensors that `names` names, outputs included."""

    def __init__(
        self, plan: Plan, call: Call, names: Sequence[str], target: Target, device: torch.device
    ) -> None:
        self._index = device.index
        self._counters, self._counter_count = counters_on(device), plan.counters
        self._buffers = plan.buffers(call)
        self._places = {name: (slot, 0) for slot, name in enumerate(names)}
        self._scratch_bytes = 0
        for name, buffer in plan.scratch.items():
            self._places[name] = len(names), self._scratch_bytes
            self._scratch_bytes += buffer.span * ITEM_BYTES[buffer.dtype]
            self._scratch_bytes += -self._scratch_bytes % _SCRATCH_ALIGNMENT
        self._allocate_scratch = allocator(Operand.dense("byte", self._scratch_bytes), device)
        self._places[COUNTERS] = len(names) + 1, 0
        self._launches = []
        for launch in plan.needed:
            arguments = binaries.stand_ins(launch, self._buffers, target)
            signature = binaries.signature(launch, arguments, target)
            self._launches.append((launch, arguments, signature))
        self.signatures = tuple(signature for _, _, signature in self._launches)
        self._steps: list[_Step] = []

    def is_ready(self) -> bool:
        """Whether `load` would compile nothing."""
        return all(
            (signature, self._index) in _loaded or binaries.ready_marker(signature).exists()
            for signature in self.signatures
        )

    def load(self) -> None:
        """Raises if a launch does not compile or does not fit the card."""
        self._steps = [self._step(*launch) for launch in self._launches]

    def __call__(self, tensors: Sequence[torch.Tensor | None]) -> None:
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self(tensors)
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if self._scratch_bytes:
            scratch = self._allocate_scratch()
            addresses.append(scratch.data_ptr())
        else:
            addresses.append(0)
        if self._counter_count:
            address, _held = self._counters.take(self._counter_count, stream)
            addresses.append(address)
        for run, template, pointers, described in self._steps:
            arguments = template.copy()
            arguments[_STREAM] = stream
            for position, slot, offset in pointers:
                arguments[position] = addresses[slot] + offset
            for position, slot, offset, at in described:
                arguments[position] = at(addresses[slot] + offset)
            run(*arguments)
        return None

    def _step(self, launch: Launch, stand_ins: list[Any], signature: str) -> _Step:
        kernel = _loaded.get((signature, self._index))
        if kernel is None:
            with torch.cuda.device(self._index):
                kernel = binaries.build(launch, stand_ins)
                kernel._init_handles()
            _loaded[signature, self._index] = kernel
        grid = (*launch.grid, 1, 1)[:3]
        # After the grid: stream, function, metadata, and the three that profilers' hooks use.
        head = [*grid, None, kernel.function, kernel.packed_metadata, None, None, None]
        planned = [launch.arguments[name] for name in launch.kernel.arg_names]
        pairs = list(zip(planned, stand_ins, strict=True))
        described = [stand_in for value, stand_in in pairs if isinstance(value, Descriptor)]
        run, prepared = descriptors.prepare(kernel.run, described)
        step = _Step(run, head, [], [])
        for value, stand_in in pairs:
            position = len(step.arguments)
            step.arguments.append(stand_in)
            if isinstance(value, Pointer):
                step.pointers.append((position, *self._place(value)))
            elif isinstance(value, Descriptor):
                at, fixed = prepared.pop(0)
                step.descriptors.append((position, *self._place(value.base), at))
                step.arguments.extend(fixed)
        return step

    def _place(self, pointer: Pointer) -> tuple[int, int]:
        slot, start = self._places[pointer.name]
        return slot, start + pointer.offset * ITEM_BYTES[self._buffers[pointer.name].dtype]
