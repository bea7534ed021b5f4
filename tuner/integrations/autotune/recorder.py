"""Describes one call: its code, its arguments, and the launch that each config would make."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from triton import TensorWrapper

from tuner.compat.autotuner import heuristics_of, is_interpreted
from tuner.integrations.autotune.declaration import Unreplayable
from tuner.integrations.autotune.describe import Describer
from tuner.integrations.autotune.kernel import Kernel, Option
from tuner.integrations.autotune.recordings import MAX_INTEGER_BYTES

_ALIGNMENT = 512  # of torch's allocator
_MAX_UNSEEN_BYTES = 64 * 2**20  # of a storage, outside all the tensors that view it
_MAX_SMALL_INTEGER_BYTES = 2**20
_ADDRESSES = range(2**40, 2**48)
_INT32_END = 2**31


class Recorder(Describer):
    """It holds the call's tensors, so it must not outlive the call."""

    def __init__(self, kernel: Kernel, named: Mapping[str, Any]) -> None:
        if kernel.problem is not None:
            raise Unreplayable(kernel.problem)
        super().__init__(kernel.code)
        self._kernel, self._grid = kernel, named.get("grid")
        self._named = {name: v for name, v in named.items() if name not in ("grid", "warmup")}
        self._tensors: list[torch.Tensor] = []
        self._in_arguments = False
        self._arguments = self._describe(self._named)

    def layout(self, options: Sequence[Option], with_grids: bool = False) -> dict[str, Any]:
        """All but the contents. That is enough to compile, and does not touch the GPU."""
        launches, failure = [], None
        for option in options:
            try:
                launches.append(self._launch(option, with_grids))
            except Unreplayable:
                raise
            except Exception as error:  # a heuristic or a grid that this config does not suit
                failure = error
        if not launches:
            raise Unreplayable(f"no launch could be worked out: {failure!r}")
        jit = self._kernel.jit
        code = {
            "kernel": self.value(jit),
            "hash": None if is_interpreted(jit) else jit.cache_key,
            "functions": self.functions,
        }
        return {"code": code, "arguments": self._arguments, "launches": launches, **self._memory()}

    def record(self, options: Sequence[Option]) -> tuple[dict[str, Any], bytes]:
        """The recording, and the contents of its integer tensors. Copying those synchronizes."""
        recording = self.layout(options, with_grids=True)
        tensors = list(zip(recording["tensors"], self._tensors, strict=True))
        floating = {facts["storage"] for facts, tensor in tensors if _is_floating(tensor)}
        integers = bytearray()
        for facts, tensor in tensors:
            # Many bytes are quantized weights, not indices, and random ones will do.
            weights = tensor.element_size() == 1 and tensor.numel() > _MAX_SMALL_INTEGER_BYTES
            if facts["storage"] not in floating and not weights and tensor.numel():
                content = _content(tensor, MAX_INTEGER_BYTES - len(integers))
                facts["content"] = [len(integers), len(integers) + len(content)]
                integers += content
        if self._kernel.reference is not None:
            recording["code"]["reference"] = self._kernel.reference
        for part in ("reset_to_zero", "restore_value"):
            recording[part] = [n for n in getattr(self._kernel, part) if n in self._arguments]
        return recording, bytes(integers)

    def _launch(self, option: Option, with_grid: bool) -> dict[str, Any]:
        own = dict(option.keywords)
        for layer in self._kernel.layers:
            if (heuristics := heuristics_of(layer)) is None:
                raise Unreplayable(f"a {type(layer).__name__} stands between it and its autotuner")
            for name, heuristic in heuristics.items():
                own[name] = heuristic({**self._named, **own})
        launch: dict[str, Any] = {"config": option.config, "arguments": self._describe(own)}
        if option.original.pre_hook is not None:
            try:
                launch["hook"] = self.value(option.original.pre_hook)
            except Unreplayable as error:
                raise Unreplayable(f"a config's pre_hook: {error}") from None
        if with_grid:
            grid: Any = self._grid
            sizes = (
                grid({**self._kernel.defaults, **self._named, **own}) if callable(grid) else grid
            )
            launch["grid"] = [operator.index(size) for size in sizes]
        return launch

    def _describe(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        described, self._in_arguments = {}, True
        try:
            for name, value in arguments.items():
                if type(value) is int and value in _ADDRESSES and value % 16 == 0:
                    raise Unreplayable("it looks like a memory address")
                described[name] = self.value(value)
        except Unreplayable as error:
            raise Unreplayable(f"argument {name}: {error}") from None
        finally:
            self._in_arguments = False
        return described

    def _object(self, value: Any) -> Any:
        if self._in_arguments and isinstance(value, TensorWrapper):
            return ["reinterpreted", self.value(value.base), self.value(value.dtype)]
        if not self._in_arguments or not isinstance(value, torch.Tensor):
            return super()._object(value)
        if not any(value is known for known in self._tensors):
            self._tensors.append(value)
        return ["tensor", next(n for n, known in enumerate(self._tensors) if known is value)]

    def _memory(self) -> dict[str, Any]:
        """Tensors that share a storage here share one in the replay."""
        views: dict[int, list[torch.Tensor]] = {}
        for tensor in self._tensors:
            views.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
        extents = {address: _extent(tensors) for address, tensors in views.items()}
        described = []
        for tensor in self._tensors:
            storage = tensor.untyped_storage()
            start = tensor.data_ptr() - storage.data_ptr() if tensor.numel() else 0
            skipped = extents[storage.data_ptr()].start
            described.append(
                {
                    "storage": list(views).index(storage.data_ptr()),
                    "dtype": str(tensor.dtype),
                    "shape": list(tensor.shape),
                    "strides": list(tensor.stride()),
                    "offset": max(start - skipped, 0) // tensor.element_size(),
                    "aligned": tensor.data_ptr() % 16 == 0,
                    "huge": storage.nbytes() >= _INT32_END,
                }
            )
        return {"tensors": described, "storages": [{"bytes": len(e)} for e in extents.values()]}


def _extent(views: list[torch.Tensor]) -> range:
    """A kernel may reach past a view, so all of a storage counts, unless most of it is unseen."""
    size = views[0].untyped_storage().nbytes()
    starts, ends = [], []
    for view in views:
        last = sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
        starts.append(int(view.storage_offset()) * view.element_size())
        ends.append(starts[-1] + max(last + 1, 0) * view.element_size())
    seen = range(min(starts) // _ALIGNMENT * _ALIGNMENT, max(ends))
    return seen if size - len(seen) > _MAX_UNSEEN_BYTES else range(size)


def _is_floating(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _content(tensor: torch.Tensor, max_bytes: int) -> bytes:
    shape = [n if step else 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    if math.prod(shape) * tensor.element_size() > max_bytes:
        raise Unreplayable(f"its integer tensors hold more than {MAX_INTEGER_BYTES >> 20} MiB")
    values = tensor.detach().as_strided(shape, tensor.stride()).cpu().numpy()
    used = values[values != 0]
    if used.size and int(used.min()) in _ADDRESSES and int(used.max()) in _ADDRESSES:
        raise Unreplayable("one of its integer tensors seems to hold memory addresses")
    return values.tobytes()
