"""One layout of a kernel's arguments, bound to the config that it runs on for now."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from time import monotonic
from typing import Any, Protocol

import torch

from tuner import client
from tuner.client.later import later
from tuner.core.errors import BadInput, TunerError, summary
from tuner.core.space import TRITON, Config
from tuner.core.target import CPU, Target
from tuner.kernels.runtime.plan import ITEM_BYTES, Call, Unfit
from tuner.kernels.runtime.planned import PlannedTunable
from tuner.kernels.runtime.tensors import allocator, operand_of

Tensors = Sequence[torch.Tensor | None]
Backend = Callable[[Tensors, tuple[Any, ...]], Any]
"""Takes what the dispatcher takes, fills the outputs that were passed, and returns all outputs."""


class Runner(Protocol):
    signatures: tuple[str, ...]

    def is_ready(self) -> bool: ...
    def load(self) -> None: ...
    def __call__(self, tensors: Tensors) -> None: ...


class Binding:
    run: Backend

    def __init__(
        self,
        tunable: PlannedTunable,
        backends: Mapping[str, Backend],
        tensors: Tensors,
        options: tuple[Any, ...],
        config: Config | None,
    ) -> None:
        self._tunable, self._backends = tunable, backends
        given = {n: t for n, t in zip(tunable.tensors, tensors, strict=True) if t is not None}
        self._device = _common_device(given)
        operands = {name: operand_of(tensor) for name, tensor in given.items()}
        call = Call(operands, dict(zip(tunable.options, options, strict=True)))
        self._shape = tunable.shape(tunable.fields_of(call))
        self._call = tunable.with_outputs(call)
        self._lay_out_outputs(call)
        self._target = target_of(self._device)
        self._runner: Runner | None = None
        self._unusable: set[Config] = set()
        self.config: Config | None = None
        self.uses, self.expires = 0, math.inf

        if config is not None and (problem := tunable.problem(config, self._shape, self._target)):
            raise BadInput(f"{tunable.name} cannot use this config: {problem}")
        if self._target == CPU and not _interpreting():
            self.run = self._run_reference
            return
        tunable.check_call(self._call, self._target)
        if config is not None:
            self._adopt(config, self._prepare(config))
        else:
            self.review()

    def __call__(self, tensors: Tensors, options: tuple[Any, ...]) -> Any:
        self.uses += 1
        if monotonic() > self.expires:
            self.review()
        return self.run(tensors, options)

    def review(self) -> None:
        """Ask what is best now, and move to it if that costs the application nothing."""
        if self.config is not None and self._capturing():
            return
        site = client.current().site(self._tunable, self._shape, self._target)
        choice = site.choice()
        if self.config is None and site.running is not None:
            self._try(site.running)  # as the other sizes in this bucket do
        waiting = False
        if self.config is None or site.is_banned(self.config):
            self._adopt_first(site)
        elif choice.source == "tuned" and choice.config != self.config:
            waiting = not self._try(choice.config, only_if_ready=True)
        site.running = self.config
        if choice.source != "tuned" or (waiting and choice.config not in self._unusable):
            self._report(site, self.uses, exact=waiting)
        self.uses, self.expires = 0, monotonic() + client.RECHECK_SECONDS

    def _adopt_first(self, site: client.Site) -> None:
        for config in self._candidates(site):
            if self._try(config):
                return
        raise TunerError(f"no config of {self._tunable.name} launches here: {self._failure}")

    def _candidates(self, site: client.Site) -> Iterator[Config]:
        yield site.choice().config
        spare = [
            self._tunable.default(site.bucket, self._target),
            *self._tunable.fallbacks(site.bucket, self._target),
        ]
        yield from sorted(spare, key=site.is_banned)

    def _try(self, config: Config, only_if_ready: bool = False) -> bool:
        if config in self._unusable:
            return False
        try:
            if problem := self._tunable.problem(config, self._shape, self._target):
                raise Unfit(problem)
            runner = self._prepare(config)
            if only_if_ready and runner is not None and not runner.is_ready():
                return False
            self._adopt(config, runner)
        except Exception as error:
            self._unusable.add(config)
            self._failure = summary(error)
            if not isinstance(error, Unfit):
                client.warn_once(f"a config of {self._tunable.name} failed: {self._failure}")
            return False
        return True

    def _prepare(self, config: Config) -> Runner | None:
        if config.backend != TRITON:
            self._tunable.check_backend(self._call, config, self._target)
            return None
        plan = self._tunable.plan(self._call, config, self._target)
        if self._target == CPU:
            from tuner.kernels.runtime.interpreter import Interpreter

            return Interpreter(plan, self._call, self._tunable.tensors, self._device)
        from tuner.kernels.runtime.launcher import Launcher

        return Launcher(plan, self._call, self._tunable.tensors, self._target, self._device)

    def _adopt(self, config: Config, runner: Runner | None) -> None:
        if runner is None:
            run = self._backends[config.backend]
        else:
            runner.load()
            self._runner, run = runner, self._launch
        self._unguarded = run
        self.config, self.run = config, self._run_unless_aliased if self._passed else run

    def _run_reference(self, given: Tensors, options: tuple[Any, ...]) -> Any:
        with torch._C._DisableAutocast():
            return self._backends["reference"](given, options)

    def _launch(self, given: Tensors, _options: tuple[Any, ...]) -> Any:
        tensors = list(given)
        for slot, allocate in self._outputs:
            if tensors[slot] is None:
                tensors[slot] = allocate()
        self._runner(tensors)  # type: ignore[misc]
        if len(self._outputs) == 1:
            return tensors[slot]
        return tuple(tensors[slot] for slot, _ in self._outputs)

    def _run_unless_aliased(self, given: Tensors, options: tuple[Any, ...]) -> Any:
        """An input that shares memory with an output is copied first."""
        tensors: list[Any] = list(given)
        for written, written_bytes in self._passed:
            start = tensors[written].data_ptr()
            for read, read_bytes in self._inputs:
                if -written_bytes < start - tensors[read].data_ptr() < read_bytes:
                    tensors[read] = _copy_with_layout(tensors[read])
        return self._unguarded(tensors, options)

    def _lay_out_outputs(self, call: Call) -> None:
        slot_of, outputs = self._tunable.tensors.index, self._tunable.outputs(call)
        self._outputs = [(slot_of(n), allocator(o, self._device)) for n, o in outputs.items()]
        given = {} if outputs.keys().isdisjoint(call.operands) else call.operands
        extents = {n: o.span * ITEM_BYTES[o.dtype] for n, o in given.items()}
        self._passed = [(slot_of(n), size) for n, size in extents.items() if n in outputs]
        self._inputs = [(slot_of(n), size) for n, size in extents.items() if n not in outputs]

    def _report(self, site: client.Site, uses: int, exact: bool) -> None:
        if self._target == CPU:
            site.report(uses)
        else:
            later(lambda: site.report(uses, self._variant(exact)))

    def _variant(self, exact: bool) -> client.Variant:
        """What the daemon needs in order to compile a winner for this process."""
        from tuner.kernels.runtime.binaries import cache_folder

        # Layouts that share binaries now will most likely share the winner's too.
        similar = self._runner.signatures if self._runner and not exact else None
        return client.Variant(self._call.to_json(), cache_folder(), similar)

    def _capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _common_device(tensors: Mapping[str, torch.Tensor]) -> torch.device:
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items())
    for name, other in others:
        if other != device:
            raise BadInput(f"{first} is on {device}, but {name} is on {other}")
    return device


def _copy_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    """The same strides, and an address that is aligned at least as well."""
    memory = tensor.as_strided((operand_of(tensor).span,), (1,)).clone()
    return memory.as_strided(tensor.shape, tensor.stride())


@cache
def target_of(device: torch.device) -> Target:
    if device.type != "cuda" or _interpreting():
        return CPU
    from tuner.devices import torch_probe

    return torch_probe.target_of(device.index)


@cache
def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
