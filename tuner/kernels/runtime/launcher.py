"""Runs a plan: through Triton's public launch, on its interpreter, or directly."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch

from tuner.client import fork_guard
from tuner.compat import triton as compat
from tuner.compat.torch import current_device, current_stream
from tuner.core.dtypes import nbytes
from tuner.core.target import CPU, Target
from tuner.kernels.runtime import binaries
from tuner.kernels.runtime.binaries import Specialization
from tuner.kernels.runtime.counters import counters_on
from tuner.kernels.runtime.offline import compile_checked
from tuner.kernels.runtime.plan import COUNTERS, Call, Descriptor, Operand, Plan, Pointer
from tuner.kernels.runtime.tensors import Tensors, allocator

_SCRATCH_ALIGNMENT = 256

_loaded: dict[tuple[str, int], Any] = {}  # by signature and device
_interpreter_lock = threading.Lock()  # it patches triton.language while it runs


def _renew_interpreter_lock() -> None:
    global _interpreter_lock
    _interpreter_lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_interpreter_lock)


class Launcher:
    """Launches as `kernel[grid](...)`.

    `launch` takes the tensors that `names` names, outputs too, and a list of their addresses to
    use up: the caller has read those already, and each reading costs host time.
    """

    def __init__(
        self, plan: Plan, call: Call, names: Sequence[str], target: Target, device: torch.device
    ) -> None:
        self._plan, self._call, self._names, self._device = plan, call, names, device
        self._needed = [] if target == CPU else binaries.specializations(plan, call, target)
        self.signatures = tuple(each.signature for each in self._needed)

    def is_ready(self) -> bool:
        """Whether `load` would compile nothing."""
        return all(
            (signature, self._device.index) in _loaded or binaries.ready_marker(signature).exists()
            for signature in self.signatures
        )

    def load(self) -> None:
        """Raises if a launch does not compile, is unsafe or does not fit the card."""
        for each in self._needed:
            if (key := (each.signature, self._device.index)) not in _loaded:
                with _on(self._device), compat.caching_in(binaries.binary_folder()):
                    compiled = compile_checked(each)
                    compat.load_kernel(compiled)
                _loaded[key] = compiled
                with suppress(OSError):  # a cache may be read-only
                    binaries.mark_ready(each.signature)

    def launch(self, tensors: Tensors, addresses: list[int]) -> None:
        with _on(self._device):
            self._launch_all(tensors, binaries.with_constexpr_fields)

    def _launch_all(self, tensors: Tensors, constant: Callable[[Any], Any]) -> torch.Tensor:
        """Returns the counters."""
        given = zip(self._names, tensors, strict=True)
        buffers = {name: tensor.detach() for name, tensor in given if tensor is not None}
        for name, scratch in self._plan.scratch.items():
            buffers[name] = allocator(Operand.dense(scratch.dtype, scratch.span), self._device)()
        buffers[COUNTERS] = torch.zeros(self._plan.counters, dtype=torch.int32, device=self._device)

        def resolve(value: Any) -> Any:
            if isinstance(value, Descriptor):
                return binaries.tensor_descriptor(value, resolve(value.base))
            if not isinstance(value, Pointer):
                return constant(value)
            tensor = buffers[value.name]
            tensor = tensor.view(torch.uint8) if value.as_bytes else tensor
            start = int(tensor.storage_offset()) + value.offset
            return tensor.as_strided((1,), (1,), start) if value.offset else tensor

        for launch in self._plan.needed:
            arguments = {name: resolve(value) for name, value in launch.arguments.items()}
            launch.kernel[launch.grid](**arguments, **launch.options)
        return buffers[COUNTERS]


class InterpreterLauncher(Launcher):
    def load(self) -> None:
        compat.patch_interpreter()

    def launch(self, tensors: Tensors, addresses: list[int]) -> None:
        # Constants stay plain: in Triton 3.9's interpreter, constexpr * tensor gives a constexpr.
        with _interpreter_lock, fork_guard():  # in this order, or waiting threads starve a fork
            counters = self._launch_all(tensors, lambda value: value)
        if counters.any():
            raise RuntimeError("the launches did not leave their counters at zero")


class _PackedLaunch(NamedTuple):
    run: Callable[..., None]
    template: list[Any]
    pointers: list[tuple[int, int, int]]  # position in the template, slot, offset in bytes
    descriptors: list[tuple[int, int, int, Callable[[int], Any]]]


class DirectLauncher(Launcher):
    """Calls compiled kernels with addresses as integers. All else is packed once, in `load`.

    Triton's own launch would bind and specialize every argument again, which costs more than a
    decode kernel runs. A call has one address for each slot: tensors, scratch, counters.
    """

    def load(self) -> None:
        super().load()
        self._index, self._counter_count = self._device.index, self._plan.counters
        self._counters, self._buffers = counters_on(self._device), self._plan.buffers(self._call)
        self._places = {name: (slot, 0) for slot, name in enumerate(self._names)}
        self._places[COUNTERS] = len(self._names) + 1, 0
        size = 0
        for name, scratch in self._plan.scratch.items():
            self._places[name] = len(self._names), size
            size += scratch.nbytes + -scratch.nbytes % _SCRATCH_ALIGNMENT
        self._scratch = allocator(Operand.dense("u8", size), self._device) if size else None
        self._packed = list(map(self._pack, self._needed))

    def launch(self, tensors: Tensors, addresses: list[int]) -> None:
        if current_device() != self._index:
            with _on(self._device):
                return self.launch(tensors, addresses)
        stream = current_stream(self._index)
        if self._scratch is None:
            addresses.append(0)
        else:
            scratch = self._scratch()
            addresses.append(scratch.data_ptr())
        if self._counter_count:
            address, _held = self._counters.take(self._counter_count, stream)
            addresses.append(address)
        for run, template, pointers, descriptors in self._packed:
            arguments = template.copy()
            arguments[compat.STREAM_POSITION] = stream
            for position, slot, offset in pointers:
                arguments[position] = addresses[slot] + offset
            for position, slot, offset, at in descriptors:
                arguments[position] = at(addresses[slot] + offset)
            run(*arguments)
        return None

    def _pack(self, each: Specialization) -> _PackedLaunch:
        planned = map(each.launch.arguments.__getitem__, each.launch.kernel.arg_names)
        pairs = list(zip(planned, each.arguments, strict=True))
        run, template, encoders = compat.direct_launch(
            _loaded[each.signature, self._index],
            each.launch.grid,
            [argument for value, argument in pairs if isinstance(value, Descriptor)],
        )
        packed = _PackedLaunch(run, template, [], [])
        for value, argument in pairs:
            position = len(template)
            template.append(argument)
            if isinstance(value, Pointer):
                packed.pointers.append((position, *self._place(value)))
            elif isinstance(value, Descriptor):
                at, fixed = encoders.pop(0)
                packed.descriptors.append((position, *self._place(value.base), at))
                template.extend(fixed)
        return packed

    def _place(self, pointer: Pointer) -> tuple[int, int]:
        slot, start = self._places[pointer.name]
        return slot, start + nbytes(self._buffers[pointer.name].dtype, pointer.offset)


def launcher_for(target: Target) -> type[Launcher]:
    return InterpreterLauncher if target == CPU else DirectLauncher if compat.IS_KNOWN else Launcher


def _on(device: torch.device) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
