"""One key of an autotuned kernel, bound to the config that it runs on for now."""

import math
import threading
from collections.abc import Iterator, Mapping
from functools import cache
from time import monotonic
from typing import Any

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from tuner import client
from tuner.core.errors import summary
from tuner.core.home import Home
from tuner.core.space import Config
from tuner.core.target import CPU, Target
from tuner.integrations.autotune import recordings
from tuner.integrations.autotune.describe import is_interpreted
from tuner.integrations.autotune.kernel import Kernel, Option
from tuner.integrations.autotune.recorder import Recorder

Named = Mapping[str, Any]

_RECORD_AGAIN_SECONDS = 600.0  # a recording can be lost with its home
_RETRY_SECONDS = 10.0
_MOST_VARIANTS = 64
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples fall in step with no loop that made the configs

_pruning = threading.RLock()  # an Autotuner keeps the call's arguments on itself meanwhile


class Binding:
    """Threads may share it. At worst, two of them do the same work."""

    option: Option

    def __init__(
        self, kernel: Kernel, autotuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._kernel, self._target = kernel, _target_of(kernel)
        self._options = {o.config: o for o in kernel.options(_pruned(autotuner, args, kwargs))}
        for option in self._options.values():
            if both := sorted(kwargs.keys() & option.original.kwargs.keys()):
                raise ValueError(f"Conflicting meta-parameters: {', '.join(both)} set by configs")
        named = {**dict(zip(autotuner.arg_names, args, strict=False)), **kwargs}
        self._key = kernel.key(named, self._target)
        self._unfit: set[Config] = set()
        # One key can launch several binaries. By hash: the layout of a call that needs each.
        self._variants: dict[str, dict[str, Any] | None] = {}
        self.binary: Any = None  # what the last launch returned
        self.uses, self.expires = 0, 0.0 if len(self._options) > 1 else math.inf
        site = self._site()
        # In a bucket that is running, another size must not be the first to compile a winner.
        wanted = site.running if self._target != CPU else None
        self.option = next(self._candidates(site, wanted))

    def review(self, named: Named) -> None:
        """Before a launch: move to the winner if that costs nothing, or else report the miss."""
        if named.get("warmup") or self._is_capturing():
            return
        self.expires = monotonic() + client.RECHECK_SECONDS
        try:
            self._review(self._site(), named)
        except Exception as error:
            self.expires = monotonic() + _RETRY_SECONDS
            topic = "home" if isinstance(error, OSError) else "recording"
            client.warn_once(f"{self._key.kernel} is not tuned: {summary(error)}", topic)
        self.uses = 0

    def note(self, binary: Any, named: Named) -> None:
        """After a launch that returned another binary than the one before."""
        self.binary = binary
        name = getattr(binary, "hash", None)
        if name is None or name in self._variants or len(self._variants) >= _MOST_VARIANTS:
            return
        settled = len(self._options) == 1 or self._site().choice() == (self.option.config, "tuned")
        self._variants[name] = None if settled else self._layout(named)

    def give_up(self, failed: Option, error: Exception) -> bool:
        """After a launch that raised. True if nothing ran, and there is another config to try."""
        if not _is_unfit(error):
            return False
        self._unfit.add(failed.config)
        if (option := next(self._candidates(self._site()), None)) is None:
            self._unfit.clear()  # the fault is this call's, and the next starts afresh
            self._adopt(next(self._candidates(self._site())))
            return False
        self._adopt(option)
        return True

    def _review(self, site: client.Site, named: Named) -> None:
        session, choice = client.current(), site.choice()
        if session.mode == "off":
            return
        if site.is_banned(self.option.config):
            self._adopt(next(self._candidates(site)))
        if choice.source != "tuned":
            self._record(session.home, named)
            site.report(self.uses + 1, self._variant(None))
        elif choice.config != self.option.config and self._is_usable(choice.config):
            self._move_if_compiled(site, self._options[choice.config], named)
        if choice.source == "tuned":
            self._kernel.recorded.pop(self._key, None)  # should it be revoked
        site.running = self.option.config

    def _candidates(self, site: client.Site, wanted: Config | None = None) -> Iterator[Option]:
        """A banned config is still better than none."""
        configs = (c for c in (wanted, site.choice().config, *self._options) if self._is_usable(c))
        return (self._options[c] for c in sorted(filter(None, configs), key=site.is_banned))

    def _is_usable(self, config: Config | None) -> bool:
        return config in self._options and config not in self._unfit

    def _adopt(self, option: Option) -> None:
        if option is not self.option:
            self.option, self.binary, self._variants = option, None, {}

    def _move_if_compiled(self, site: client.Site, winner: Option, named: Named) -> None:
        """For every binary that this key has launched, the winner's must be in Triton's cache."""
        if self._target == CPU:
            self._adopt(winner)
            return
        from tuner.integrations.autotune.offline import ready_marker

        if self._variants and not any(self._variants.values()):  # it was on another winner
            self._variants[self.binary.hash] = self._layout(named)
        calls = [
            {**layout, "launches": [launch], "running": name}
            for name, layout in list(self._variants.items())
            if layout is not None
            for launch in layout["launches"]
            if launch["config"] == winner.config
        ]
        missing = [call for call in calls if not ready_marker(call).exists()]
        if missing:
            recordings.declare(client.current().home, self._kernel.declaration)
        elif calls:
            self._adopt(winner)
        for call in missing:
            site.report(self.uses + 1, self._variant(call))

    def _layout(self, named: Named) -> dict[str, Any] | None:
        try:
            return Recorder(self._kernel, named).layout(list(self._options.values()))
        except Exception:
            return None  # recording meets the same obstacle, and reports it

    def _record(self, home: Home, named: Named) -> None:
        if monotonic() < self._kernel.recorded.get(self._key, -math.inf) + _RECORD_AGAIN_SECONDS:
            return
        recordings.declare(home, self._kernel.declaration)
        if recordings.is_needed(home, self._key):
            recordings.require_room(home)
            others = [o for o in self._options.values() if self._is_usable(o.config)]
            try:
                recorded = Recorder(self._kernel, named).record(_spread(others))
            except Exception as error:
                recorded = {"problem": summary(error)}, b""
            recordings.save(home, self._key, *recorded)
        self._kernel.recorded[self._key] = monotonic()

    def _variant(self, call: dict[str, Any] | None) -> client.Variant | None:
        """Without a call, the winner is compiled for the recorded one."""
        if self._target == CPU:
            return None
        from tuner.integrations.autotune.offline import cache_folder, ready_marker

        return client.Variant(call, cache_folder(), ready_marker(call).name if call else None)

    def _site(self) -> client.Site:
        return client.current().site_of(self._kernel.tunable, self._key, self._target)

    def _is_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _pruned(autotuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    with _pruning:
        autotuner.nargs = dict(zip(autotuner.arg_names, args, strict=False))
        try:
            return list(autotuner.prune_configs(kwargs)) or autotuner.configs[:1]
        finally:
            autotuner.nargs = None


def _spread(options: list[Option]) -> list[Option]:
    """The first, then each far from those before it: neighbours in a list tend to err alike."""
    order = sorted(range(len(options)), key=lambda index: index * _GOLDEN_RATIO % 1)
    return [options[index] for index in order]


def _is_unfit(error: Exception) -> bool:
    if isinstance(error, InterpreterError):  # it meets a static assertion only as it runs
        return "AssertionError" in str(error)
    return isinstance(error, CompilationError | OutOfResources | PTXASError)


def _target_of(kernel: Kernel) -> Target:
    return CPU if is_interpreted(kernel.jit) else _target_of_gpu(torch.cuda.current_device())


@cache
def _target_of_gpu(index: int) -> Target:
    from tuner.devices.torch_probe import target_of

    return target_of(index)
