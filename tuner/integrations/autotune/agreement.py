"""A foreign kernel has no reference, so its configs are held against each other.

A few of them vote, and one of the largest group that agrees stands in for the reference.
"""

import math
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import torch
import triton

from tuner.core.errors import TunerError, summary
from tuner.core.space import Config
from tuner.integrations.autotune.rebuild import Rebuilder
from tuner.integrations.autotune.recordings import INTEGERS, Recording
from tuner.integrations.autotune.replay import FILLERS, Filler, Replay
from tuner.worker.verify import Expected

_VOTERS = 5
_ROW, _CHUNK = 256, 2**24
_FP8_ALLOWANCE = 64  # one step of its rounding is that many times the finest tolerance
_MOST_PANELS = 8

_panels: dict[Path, "Panel"] = {}


class Consensus:
    """What one config has made of a replay's storages."""

    def __init__(self, replay: Replay, config: Config) -> None:
        self._initial, self._dtypes = replay.initial, replay.dtypes
        pairs = enumerate(zip(replay.outputs(config), replay.initial, strict=True))
        self.written = {n: after.clone() for n, (after, before) in pairs if not after.equal(before)}

    def is_finite(self) -> bool:
        return all(
            bool(chunk.float().isfinite().all())
            for number, after in self.written.items()
            if self._dtypes[number].is_floating_point
            for chunk in after.view(self._dtypes[number]).split(_CHUNK)
        )

    def error(self, storages: Sequence[torch.Tensor]) -> float:
        """The worst of all storages. Integers must be equal, and so must what was only read."""
        worst = 0.0
        for number, (found, before) in enumerate(zip(storages, self._initial, strict=True)):
            wanted, dtype = self.written.get(number, before), self._dtypes[number]
            if found.equal(wanted):
                continue
            if wanted is before or not dtype.is_floating_point:
                return 1.0
            chunks = (each.view(dtype).split(_CHUNK) for each in (found, wanted, before))
            error = max(_error(*chunk) for chunk in zip(*chunks, strict=True))
            worst = max(worst, error / (_FP8_ALLOWANCE if dtype.itemsize == 1 else 1))
        return worst


class Panel:
    """Decides, once in each worker, which data suits a recording and which config is right."""

    def __init__(self, folder: Path, recording: Recording, device: str, tolerance: float) -> None:
        self.recording, self._folder, self._device = recording, folder, device
        self._tolerance, self._rebuilt = tolerance, Rebuilder(recording)
        self._integers = (folder / INTEGERS).read_bytes()
        self._failure = "each has ended a worker"
        if device != "cpu":  # for descriptors that are made on the device
            triton.set_allocator(
                lambda size, *_: torch.empty(size, dtype=torch.int8, device=device)
            )
        self._elected, self._fill, self._written = self._elect()

    def inputs(self) -> Replay:
        replay = self._replay(self._fill)
        replay.restore_between_launches(self._written)
        return replay

    def consensus(self, replay: Replay) -> Consensus:
        return Consensus(replay, self._elected)

    def _elect(self) -> tuple[Config, Filler, list[int]]:
        for fill in (*FILLERS, FILLERS[0]):  # a kernel may write infinities on purpose
            replay = self._replay(fill)
            config, consensus = self._vote(replay)
            if consensus.is_finite():
                break
        if not consensus.written:
            raise TunerError("it writes nothing in a replay, so its configs cannot be compared")
        if consensus.error(replay.outputs(config)) > self._tolerance:
            raise TunerError("its results vary from run to run, so its configs cannot be compared")
        return config, fill, list(consensus.written)

    def _vote(self, replay: Replay) -> tuple[Config, Consensus]:
        """A tie goes to the earlier config: the first is what applications have been running."""
        groups: dict[Config, Consensus] = {}
        votes: dict[Config, int] = {}
        for config in self._rebuilt.launches:
            if (result := self._attempt(replay, config)) is None:
                continue
            storages = [result.written.get(n, each) for n, each in enumerate(replay.initial)]
            alike = (c for c, group in groups.items() if group.error(storages) <= self._tolerance)
            leader = next(alike, config)
            groups.setdefault(leader, result)
            votes[leader] = votes.get(leader, 0) + 1
            if 2 * votes[leader] > _VOTERS or sum(votes.values()) == _VOTERS:
                break
        if not votes:
            raise TunerError(f"none of its configs launches in a replay: {self._failure}")
        elected = max(votes, key=lambda config: (bool(groups[config].written), votes[config]))
        earlier = takewhile(lambda config: config != elected, self._rebuilt.launches)
        passed_over = [mark for mark in map(self._mark, earlier) if mark.exists()]
        if passed_over and votes[elected] == 1:  # the daemon may merely have been stopped
            for mark in passed_over:
                mark.unlink()
            raise TunerError("a config has ended a worker, and no two of the others agree")
        return elected, groups[elected]

    def _mark(self, config: Config) -> Path:
        return self._folder / f"voting-{list(self._rebuilt.launches).index(config)}"

    def _attempt(self, replay: Replay, config: Config) -> Consensus | None:
        """A config that ends this worker leaves its mark, and the next worker passes it over."""
        if (mark := self._mark(config)).exists():
            return None
        mark.touch()
        try:
            result = Consensus(replay, config)
        except torch.OutOfMemoryError:
            mark.unlink()
            raise
        except Exception as error:
            if self._device != "cpu":
                torch.cuda.synchronize()  # raises if the device has been spoilt
            result, self._failure = None, summary(error)
        mark.unlink()
        return result

    def _replay(self, fill: Filler) -> Replay:
        return Replay(self.recording, self._rebuilt, self._integers, self._device, fill)


def panel_for(folder: Path, recording: Recording, device: str, tolerance: float) -> Panel:
    if folder not in _panels or _panels[folder].recording != recording:
        if len(_panels) >= _MOST_PANELS:
            del _panels[next(iter(_panels))]
        _panels[folder] = Panel(folder, recording, device, tolerance)
    return _panels[folder]


def _error(found: torch.Tensor, wanted: torch.Tensor, before: torch.Tensor) -> float:
    """Relative to what was written: the random values around it may be far larger."""
    found, wanted = found.float(), wanted.float()
    same = (found == wanted) | (found.isnan() & wanted.isnan())
    difference = (found - wanted).masked_fill_(same, 0)
    if not bool(difference.isfinite().all()):
        return math.inf
    scale = wanted.masked_fill((wanted == before.float()) | ~wanted.isfinite(), 0)
    scale, difference = (
        torch.nn.functional.pad(each, (0, -len(each) % _ROW)).view(-1, _ROW)
        for each in (scale, difference)
    )
    return Expected(scale).error(scale + difference)
