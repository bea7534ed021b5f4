"""Decides what is right for a recording: the kernel's reference, or else most of its configs."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tuner.core.errors import TunerError, summary
from tuner.core.space import Config
from tuner.integrations.autotune.compare import Result
from tuner.integrations.autotune.rebuild import Rebuilder
from tuner.integrations.autotune.recordings import INTEGERS, Recording
from tuner.integrations.autotune.replay import FILLERS, Filler, Outputs, Replay

_MAX_VOTERS = 5
_MAX_CHECKERS = 8


class Expectation(NamedTuple):
    """What `Tunable.reference` returns."""

    error: Any  # takes Outputs, and gives their relative error
    disagreements: Mapping[Config, str]  # the voters that differed from the majority, and how


class Checker(ABC):
    """Made once in each worker. It also finds the kind of random data that suits the kernel."""

    _fill: Filler
    _written: list[int]  # the storages that a launch changes

    def __init__(self, folder: Path, recording: Recording, device: str, tolerance: float) -> None:
        self.recording, self._folder, self._device = recording, folder, device
        self._tolerance, self._rebuilt = tolerance, Rebuilder(recording)
        self._integers = (folder / INTEGERS).read_bytes()
        self._failure = "each has ended a worker"
        if device != "cpu":  # for descriptors that are made on the device
            triton.set_allocator(
                lambda size, *_: torch.empty(size, dtype=torch.int8, device=device)
            )
        self._prepare()

    def inputs(self) -> Replay:
        replay = self._replay(self._fill)
        replay.restore_between_launches(self._written)
        return replay

    @abstractmethod
    def expectation(self, replay: Replay) -> Expectation: ...

    @abstractmethod
    def _prepare(self) -> None:
        """Sets `_fill` and `_written`. Raises TunerError if configs cannot be checked."""

    def _replay(self, fill: Filler) -> Replay:
        return Replay(self.recording, self._rebuilt, self._integers, self._device, fill)

    def _voters(self, replay: Replay) -> Iterator[Result]:
        """The results of the first few configs that launch."""
        results = (self._attempt(replay, config) for config in self._rebuilt.launches)
        result = None
        for result in islice(filter(None, results), _MAX_VOTERS):
            yield result
        if result is None:
            raise TunerError(f"none of its configs launches in a replay: {self._failure}")

    def _crash_marker(self, config: Config) -> Path:
        return self._folder / f"voting-{list(self._rebuilt.launches).index(config)}"

    def _attempt(self, replay: Replay, config: Config) -> Result | None:
        """A config that ends this worker leaves its marker, and the next worker skips it."""
        if (marker := self._crash_marker(config)).exists():
            return None
        marker.touch()
        try:
            result = Result(replay, replay.outputs(config), self._tolerance)
        except torch.OutOfMemoryError:
            marker.unlink()
            raise
        except Exception as error:
            if self._device != "cpu":
                torch.cuda.synchronize()  # raises if the context is lost
            result, self._failure = None, summary(error)
        marker.unlink()
        return result


class _Vote(NamedTuple):
    fill: Filler
    leaders: dict[Config, Config | None]  # by voter: the first that it agrees with. None for NaN
    is_finite: bool


class _ByMajority(Checker):
    """One of the largest group of voters that agree stands in for a reference."""

    def expectation(self, replay: Replay) -> Expectation:
        result = Result(replay, replay.outputs(self._elected), self._tolerance)
        if result.has_nan():
            raise TunerError("it writes NaN on random data, so its configs cannot be compared")
        return Expectation(result.error, self._disagreements)

    def _prepare(self) -> None:
        votes = []
        for fill in FILLERS:
            votes.append(self._vote(fill))
            if votes[-1].is_finite:
                break
        # Some kernels write infinities on purpose. NaN is the data's fault, or else a config's.
        vote = min(votes, key=lambda v: (list(v.leaders.values()).count(None), not v.is_finite))
        self._fill, replay = vote.fill, self._replay(vote.fill)
        self._elected, result = self._elect(vote, replay)
        self._written = list(result.written)
        if result.error(replay.outputs(self._elected)) > self._tolerance:
            raise TunerError("its results vary from run to run, so its configs cannot be compared")
        agreed = list(vote.leaders.values()).count(self._elected)
        majority = f"the result of {agreed} of the {len(vote.leaders)} configs compared"
        self._disagreements: dict[Config, str] = {}
        for config, leader in vote.leaders.items():
            if leader is None:
                self._disagreements[config] = f"it writes NaN, unlike {majority}"
            elif (error := result.error(replay.outputs(config))) > self._tolerance:
                self._disagreements[config] = f"it differs by {error:.2g} from {majority}"

    def _vote(self, fill: Filler) -> _Vote:
        groups: dict[Config, Result] = {}
        leaders: dict[Config, Config | None] = {}
        is_finite = True
        for result in self._voters(self._replay(fill)):
            config, is_finite = result.outputs.config, is_finite and result.is_finite()
            if result.has_nan():
                leaders[config] = None
                continue
            alike = (c for c, g in groups.items() if g.error(result.outputs) <= self._tolerance)
            leaders[config] = leader = next(alike, config)
            groups.setdefault(leader, result)
        return _Vote(fill, leaders, is_finite)

    def _elect(self, vote: _Vote, replay: Replay) -> tuple[Config, Result]:
        """A tie goes to the earlier config: the first is what applications have been running."""
        sizes = Counter(leader for leader in vote.leaders.values() if leader is not None)
        for elected, size in sizes.most_common():
            if not (result := Result(replay, replay.outputs(elected), self._tolerance)).written:
                continue
            earlier = takewhile(elected.__ne__, self._rebuilt.launches)
            skipped = [marker for marker in map(self._crash_marker, earlier) if marker.exists()]
            if skipped and size == 1:  # the daemon may merely have been stopped
                for marker in skipped:
                    marker.unlink()
                raise TunerError("a config has ended a worker, and no two of the others agree")
            return elected, result
        what = "NaN" if None in vote.leaders.values() else "nothing"
        raise TunerError(f"it writes {what} on random data, so its configs cannot be compared")


class _ByReference(Checker):
    """The reference runs in the kernel's place: on the same buffers, after the config's hook."""

    def expectation(self, replay: Replay) -> Expectation:
        first = next(iter(self._rebuilt.launches))
        last = {self._dependence(first): self._expected(replay, first)}

        def error(outputs: Outputs) -> float:
            if (dependence := self._dependence(outputs.config)) not in last:
                outputs = Result(replay, outputs, self._tolerance).outputs  # before it is rewritten
                last.clear()
                last[dependence] = self._expected(replay, outputs.config)
            expected = last[dependence]
            if expected.has_nan():
                return float("inf")
            # Under one grid, partial results too are compared element by element.
            return expected.error(outputs._replace(grid=expected.outputs.grid))

        return Expectation(error, {})

    def _prepare(self) -> None:
        self._described = self.recording["code"]["reference"]
        self._function = self._rebuilt.value(self._described["function"])
        first, usable = next(iter(self._rebuilt.launches)), []
        for fill in FILLERS:
            self._fill, replay = fill, self._replay(fill)
            expected = self._expected(replay, first)
            self._written = [*expected.written, *replay.declared_mutable]
            if expected.is_finite():
                return
            if not expected.has_nan():
                usable.append(fill)
        if not usable:
            raise TunerError("its reference gives NaN on random data")
        self._fill = usable[0]

    def _dependence(self, config: Config) -> str:
        """All of a config that the reference's result may depend on."""
        launch = self._rebuilt.launches[config]
        names = (*self._described["positional"], *self._described["keywords"])
        return json.dumps([launch.get("hook"), *map(launch["arguments"].get, names)])

    def _expected(self, replay: Replay, config: Config) -> Result:
        arguments = self._rebuilt.value(self._described["defaults"]) | replay.start(config)
        plain = {n: v.value if type(v) is tl.constexpr else v for n, v in arguments.items()}
        hooked = Result(replay, replay.current(config), self._tolerance)

        def is_unchanged() -> bool:
            return all(map(torch.equal, hooked.outputs.storages, replay.current(config).storages))

        try:
            returned = self._function(
                *(plain[name] for name in self._described["positional"]),
                **{name: plain[name] for name in self._described["keywords"]},
            )
            if isinstance(returned, torch.Tensor | tuple | list) and is_unchanged():
                returned = self._by_output([returned] if torch.is_tensor(returned) else returned)
            if isinstance(returned, Mapping):
                for name, value in {n: v.clone() for n, v in returned.items()}.items():
                    plain[name].copy_(value.reshape(plain[name].shape))
        except (torch.OutOfMemoryError, TunerError):
            raise
        except Exception as error:
            raise TunerError(f"its reference failed: {summary(error)}") from None
        after = replay.current(config).storages
        unwritten = {n for n, each in enumerate(hooked.outputs.storages) if each.equal(after[n])}
        if len(unwritten) == len(after) and not isinstance(returned, Mapping):
            raise TunerError("its reference neither writes nor returns an output")
        scratch = unwritten & replay.declared_mutable if len(unwritten) < len(after) else ()
        return Result(replay, replay.current(config), self._tolerance, scratch)

    def _by_output(self, returned: Any) -> dict[str, torch.Tensor]:
        if len(returned) != len(self._outputs):
            raise TunerError(
                f"its reference returns {len(returned)} tensors, and the kernel writes "
                f"{', '.join(self._outputs) or 'none'}: return a dict by argument name"
            )
        return dict(zip(self._outputs, returned, strict=True))

    @cached_property
    def _outputs(self) -> list[str]:
        """The tensor arguments that the configs write, in the kernel's order."""
        replay = self._replay(self._fill)
        written = [replay.changed_arguments(each.outputs) for each in self._voters(replay)]
        common = set.intersection(*filter(None, written)) if any(written) else set()
        return [name for name in self._rebuilt.kernel.arg_names if name in common]


_checkers: dict[Path, Checker] = {}


def checker_for(folder: Path, recording: Recording, device: str, tolerance: float) -> Checker:
    if folder not in _checkers or _checkers[folder].recording != recording:
        if len(_checkers) >= _MAX_CHECKERS:
            del _checkers[next(iter(_checkers))]
        kind = _ByReference if "reference" in recording["code"] else _ByMajority
        _checkers[folder] = kind(folder, recording, device, tolerance)
    return _checkers[folder]
