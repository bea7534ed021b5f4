"""A recorded call on the worker's own buffers: the integers as recorded, the rest at random."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch

from tuner.core.space import Config
from tuner.integrations.autotune.rebuild import Rebuilder
from tuner.integrations.autotune.recordings import Recording

Filler = Callable[[torch.Tensor], torch.Tensor]

# Tried in turn, until the outputs are finite. Small values keep recurrences from overflowing, and
# positive ones suit roots, logarithms and divisors.
FILLERS: tuple[Filler, ...] = (
    lambda values: values.normal_(0, 1 / 16),
    lambda values: values.uniform_(0.25, 0.75),
    lambda values: values.uniform_(2**-10, 2**-8),
    lambda values: values.uniform_(-0.75, -0.25),
)
_WORD_BYTES = 16  # a storage can then be viewed in any dtype
_CHUNK = 2**24


class Outputs(NamedTuple):
    config: Config
    grid: tuple[int, ...]
    storages: list[torch.Tensor]  # all of a replay's, as bytes


class Replay:
    def __init__(
        self, recording: Recording, rebuilt: Rebuilder, integers: bytes, device: str, fill: Filler
    ) -> None:
        self.device, self._recording, self._rebuilt = device, recording, rebuilt
        sizes = (-(-s["bytes"] // _WORD_BYTES) * _WORD_BYTES for s in recording["storages"])
        self._storages = [torch.zeros(size, dtype=torch.uint8, device=device) for size in sizes]
        self._tensors = [_view(self._storages, facts) for facts in recording["tensors"]]
        self.dtypes = self._fill(integers, fill)
        self._arguments = rebuilt.arguments(self._tensors.__getitem__)
        for name in recording["reset_to_zero"]:
            if isinstance(self._arguments[name], torch.Tensor):
                self._arguments[name].zero_()
        self._restored: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._launches: dict[Config, tuple[Any, dict[str, Any], tuple[int, ...]]] = {}

    @cached_property
    def initial(self) -> list[torch.Tensor]:
        """What checks start from. A replay that is only timed needs no such copy."""
        return [storage.clone() for storage in self._storages]

    @cached_property
    def declared_mutable(self) -> set[int]:
        """The storages of the arguments in `reset_to_zero` and `restore_value`."""
        names = [*self._recording["reset_to_zero"], *self._recording["restore_value"]]
        described = [self._recording["arguments"][name] for name in names]
        return {self._recording["tensors"][n]["storage"] for n in _tensor_numbers(described)}

    def outputs(self, config: Config) -> Outputs:
        """After one launch from the initial contents. The next launch changes them."""
        self._launch(config, self.start(config))
        return self.current(config)

    def start(self, config: Config) -> dict[str, Any]:
        """Restores the initial contents, runs the config's hook, and returns the arguments."""
        for storage, initial in zip(self._storages, self.initial, strict=True):
            storage.copy_(initial)
        return self._run_hook(config)

    def current(self, config: Config) -> Outputs:
        return Outputs(config, tuple(self._rebuilt.launches[config]["grid"]), self._storages)

    def changed_arguments(self, outputs: Outputs) -> set[str]:
        def has_changed(number: int) -> bool:
            facts = self._recording["tensors"][number]
            return not _view(outputs.storages, facts).equal(_view(self.initial, facts))

        described = self._recording["arguments"].items()
        return {name for name, value in described if any(map(has_changed, _tensor_numbers(value)))}

    def restore_between_launches(self, written: list[int]) -> None:
        """Counters and indices must start afresh, or a kernel could run off its buffers.

        So must what its author asked to have reset. Other floats may drift: it costs no time.
        """
        asked = self.declared_mutable
        numbers = {n for n in written if n in asked or not self.dtypes[n].is_floating_point}
        self._restored = [(self._storages[n], self._storages[n].clone()) for n in numbers]

    def launch_again(self, config: Config) -> None:
        for storage, start in self._restored:
            storage.copy_(start)
        self._launch(config, self._run_hook(config))

    def _run_hook(self, config: Config) -> dict[str, Any]:
        if config not in self._launches:
            launch, tensor = self._rebuilt.launches[config], self._tensors.__getitem__
            own = {n: self._rebuilt.value(v, tensor) for n, v in launch["arguments"].items()}
            hook = self._rebuilt.value(launch.get("hook"))
            self._launches[config] = hook, {**self._arguments, **own}, tuple(launch["grid"])
        hook, arguments, grid = self._launches[config]
        if hook is not None:
            hook({**arguments, "grid": grid, "warmup": False})
        return arguments

    def _launch(self, config: Config, arguments: dict[str, Any]) -> None:
        self._rebuilt.kernel.run(grid=self._launches[config][2], warmup=False, **arguments)

    def _fill(self, integers: bytes, fill: Filler) -> list[torch.dtype]:
        """Returns the dtype in which each storage is compared: that of a floating view, if any."""
        dtypes: dict[int, torch.dtype] = {}
        views = list(zip(self._recording["tensors"], self._tensors, strict=True))
        for facts, tensor in sorted(views, key=lambda view: not view[1].is_floating_point()):
            storage = self._storages[facts["storage"]]
            if "content" in facts:
                _copy_into(tensor, integers[slice(*facts["content"])])
            elif facts["storage"] not in dtypes:
                _randomize(storage.view(tensor.dtype), fill)
            dtypes.setdefault(facts["storage"], tensor.dtype)
        return [dtypes[number] for number in range(len(self._storages))]


def _view(storages: list[torch.Tensor], facts: dict[str, Any]) -> torch.Tensor:
    dtype = getattr(torch, facts["dtype"].removeprefix("torch."))
    whole: torch.Tensor = storages[facts["storage"]].view(dtype)
    return whole.as_strided(facts["shape"], facts["strides"], facts["offset"])


def _copy_into(tensor: torch.Tensor, content: bytes) -> None:
    shape = [n if step else 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    values = torch.frombuffer(bytearray(content), dtype=tensor.dtype).view(shape)
    tensor.as_strided(shape, tensor.stride()).copy_(values)


def _randomize(whole: torch.Tensor, fill: Filler) -> None:
    if not whole.is_floating_point():
        whole.view(torch.uint8).random_(2 if whole.dtype == torch.bool else 64)
        return
    for chunk in whole.split(_CHUNK):
        values = fill(torch.empty(len(chunk), device=whole.device))
        chunk.copy_(values.mul_(16) if whole.element_size() == 1 else values)


def _tensor_numbers(described: Any) -> Iterator[int]:
    if isinstance(described, list):
        if described[:1] == ["tensor"]:
            yield described[1]
        for part in described:
            yield from _tensor_numbers(part)
