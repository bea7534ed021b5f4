"""One key of an autotuned kernel, bound to the config that it runs on for now."""

import math
import threading
from collections.abc import Iterator, Mapping
from functools import cache
from time import monotonic
from typing import Any

import torch

from tuner import client
from tuner.client.selector import Selector
from tuner.compat import autotuner as compat
from tuner.compat import torch as compat_torch
from tuner.compat.triton import cache_folder
from tuner.core.errors import TunerError, summary
from tuner.core.home import Home
from tuner.core.space import Config
from tuner.core.target import CPU, Target
from tuner.integrations.autotune import recordings
from tuner.integrations.autotune.kernel import Kernel, Option
from tuner.integrations.autotune.recorder import Recorder

Named = Mapping[str, Any]
Layout = dict[str, Any]

_RECORD_AGAIN_SECONDS = 600.0  # a recording can be lost with its home
_RETRY_SECONDS = 10.0
_MAX_VARIANTS = 64
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples fall in step with no loop that made the configs

_call = threading.local()  # `named`: the arguments of the call that this thread is reviewing


class SharedCache:
    """`Autotuner.cache`: libraries read tuner's choices there, and may put their own."""

    def __init__(self, autotuner: Any) -> None:
        self._autotuner = autotuner
        self._ours: dict[tuple[Any, int], Any] = {}  # holding a config keeps its id unique

    def put(self, key: Any, config: Any) -> None:
        self._ours[key, id(config)] = config
        self._autotuner.cache[key] = config

    def is_foreign(self, key: Any) -> bool:
        """Whether a subclass has chosen for this key, or Triton did before tuner came."""
        config = self._autotuner.cache.get(key)
        return config is not None and (key, id(config)) not in self._ours


class Binding(Selector):
    option: Option

    def __init__(
        self, kernel: Kernel, configs: list[Any], named: Named, cache: SharedCache, cache_key: Any
    ) -> None:
        """`configs` are those that survive this call's pruning. No other is ever launched."""
        self._kernel, self._cache, self.cache_key = kernel, cache, cache_key
        self._options = {option.config: option for option in kernel.options(configs)}
        for config in configs:
            if both := sorted(named.keys() & config.kwargs.keys()):
                raise ValueError(f"Conflicting meta-parameters: {', '.join(both)} set by configs")
        is_interpreted = compat.is_interpreted(kernel.jit)
        target = CPU if is_interpreted else _target_of_gpu(compat_torch.current_device())
        super().__init__(kernel.tunable, kernel.key(named, target), target)
        # One key can launch several binaries. By hash: the layout of a call that needs each.
        self._variants: dict[str, Layout | None] = {}
        self.binary: Any = None  # what the last launch returned
        self.expires = 0.0 if len(self._options) > 1 else math.inf
        self.load_first(self.site())

    def review_call(self, named: Named) -> None:
        """`review`, before the launch of this call. It never raises."""
        _call.named = named
        try:
            self.review()
        except Exception as error:
            self.uses, self.expires = 0, monotonic() + _RETRY_SECONDS
            topic = "home" if isinstance(error, OSError) else "recording"
            client.warn_once(f"{self.key.kernel} is not tuned: {summary(error)}", topic)
        finally:
            _call.named = None

    def note_binary(self, binary: Any, named: Named) -> None:
        """After a launch that returned another binary than the one before."""
        self.binary = binary
        name = getattr(binary, "hash", None)
        if name is None or name in self._variants or len(self._variants) >= _MAX_VARIANTS:
            return
        is_final = len(self._options) == 1 or self.site().choice() == (self.config, "tuned")
        self._variants[name] = None if is_final else self._layout(named)

    def replace(self, failed: Option, error: Exception) -> bool:
        """After a launch that raised. True if nothing ran, and there is another config to try."""
        if not compat.is_unfit(error):
            return False
        self.reject(failed.config, error)
        try:
            self.load_first(self.site())
        except TunerError:
            self.rejected.clear()  # the fault is this call's, and the next starts afresh
            self.load_first(self.site())
            return False
        return True

    def load(self, config: Config) -> None:
        option = self._option_of(config)
        if config != self.config:
            self.option, self.binary, self._variants = option, None, {}
            self._cache.put(self.cache_key, option.original)

    def is_ready(self, config: Config) -> bool:
        """For every binary that this key has launched, that of `config` is in Triton's cache."""
        self._option_of(config)
        if self.target == CPU:
            return True
        calls = self._calls_on(config)
        return bool(calls) and all(_ready_marker(call).exists() for call in calls)

    def may_switch(self) -> bool:
        is_capturing = torch.cuda.is_initialized() and compat_torch.is_capturing()
        return not (is_capturing or _call.named.get("warmup"))

    def fallbacks(self, site: client.Site) -> Iterator[Config]:
        return iter(self._options)

    def review(self) -> None:
        super().review()
        if self.site().choice().source == "tuned":
            self._kernel.recorded.pop(self.key, None)  # so that a revoked key is recorded at once

    def report(self, site: client.Site, uses: int, awaited: Config | None) -> None:
        session = client.current()
        if session.mode == "off":
            return
        if awaited is None:
            self._record(session.home)
            # Without a call, the winner is compiled for the recorded one.
            variant = None if self.target == CPU else client.Variant(None, cache_folder(), None)
            site.report(uses, variant)
            return
        recordings.declare(session.home, self._kernel.declaration)
        for call in self._calls_on(awaited):
            if not (marker := _ready_marker(call)).exists():
                site.report(uses, client.Variant(call, cache_folder(), marker.name))

    def _option_of(self, config: Config) -> Option:
        if config not in self._options:
            raise TunerError("it is pruned for this call")
        return self._options[config]

    def _calls_on(self, config: Config) -> list[Layout]:
        """For each binary that this key has launched, a call with one launch, on `config`."""
        if self._variants and not any(self._variants.values()):  # it was on another winner
            self._variants[self.binary.hash] = self._layout(_call.named)
        return [
            {**layout, "launches": [launch], "running": name}
            for name, layout in list(self._variants.items())
            if layout is not None
            for launch in layout["launches"]
            if launch["config"] == config
        ]

    def _layout(self, named: Named) -> Layout | None:
        try:
            return Recorder(self._kernel, named).layout(list(self._options.values()))
        except Exception:
            return None  # recording meets the same problem, and reports it

    def _record(self, home: Home) -> None:
        if monotonic() < self._kernel.recorded.get(self.key, -math.inf) + _RECORD_AGAIN_SECONDS:
            return
        recordings.declare(home, self._kernel.declaration)
        if recordings.is_needed(home, self.key):
            recordings.require_space(home)
            usable = [o for o in self._options.values() if o.config not in self.rejected]
            try:
                recorded = Recorder(self._kernel, _call.named).record(_spread(usable))
            except Exception as error:
                recorded = {"problem": summary(error)}, b""
            recordings.save(home, self.key, *recorded)
        self._kernel.recorded[self.key] = monotonic()


def _spread(options: list[Option]) -> list[Option]:
    """The first, then each far from those before it: neighbours in a list tend to err alike."""
    order = sorted(range(len(options)), key=lambda index: index * _GOLDEN_RATIO % 1)
    return [options[index] for index in order]


def _ready_marker(call: Layout) -> Any:
    from tuner.integrations.autotune.offline import ready_marker  # it loads Gluon, which is slow

    return ready_marker(call)


@cache
def _target_of_gpu(index: int) -> Target:
    from tuner.devices.torch_probe import target_of

    return target_of(index)
