"""Replays the search on the sweeps that bench/sweep.py has recorded.

    python tests/search/replay.py [--held-out] [--no-starts] [--no-model] [--other-shapes]

Whoever changes the search should look at the held-out sweeps only once, at the end.
"""

import argparse
import json
import random
from functools import cached_property
from itertools import product
from pathlib import Path
from statistics import fmean, median

from tuner.core import registry
from tuner.core.space import Config, Space
from tuner.core.target import Target
from tuner.core.tunable import Binary
from tuner.search import Explorer, finalists, judge, nearest_first
from tuner.settings import Settings

SWEEPS = Path(__file__).with_name("sweeps")

# How many configs the daemon asks for at once on 16 cores: beside five other jobs, and alone.
_AT_ONCE = (4, 10)
# A job's seconds for each trial, from a cold cache. They decide when a stalled search stops.
_TRIAL_SECONDS = {"linear": 0.2, "moe": 0.4, "attention": 0.8}


class Recording:
    """The search sees `quick` times, one for each config, and is judged on careful ones.

    A space's starts often hold the best config. Without them, the guided steps must find the best
    of the grid from the default.
    """

    def __init__(self, path, with_starts):
        document = json.loads(path.read_text())
        assert (document["format"], document["version"]) == ("tuner-sweep", 1)
        self.name, self.kernel, self.held_out = path.stem, document["kernel"], document["held_out"]
        axes, self.default = document["axes"], Config(document["default"][0])
        self.tunable, self.target = registry.find(self.kernel), Target.parse(document["target"])
        self.shape = self.tunable.shape(document["shape"])
        points = [Config(zip(axes, point, strict=True)) for point in product(*axes.values())]
        self.binaries = {
            config: [Binary(*document["binaries"][index]) for index in indices]
            for config, indices in zip(points, document.get("grid_binaries", ()), strict=False)
        }
        grid = {c: t for c, t in zip(points, document["grid"], strict=True) if t is not None}
        starts = {Config(config): t for config, t in document["starts"] if with_starts}
        others = starts | {self.default: document["default"][1]}
        self.space = Space(axes, grid.__contains__, list(starts))
        self.quick = {c: t for c, t in (grid | others).items() if not isinstance(t, str)}
        raced = {Config(config): times for config, times in document["race"]}
        self._raced = {c: times for c, times in raced.items() if c in self.quick}
        self._drift = median(median(times) / self.quick[c] for c, times in self._raced.items())
        self._best = min(map(median, self._raced.values()))

    @cached_property
    def trials(self):
        """What one job on this shape leaves in the database, for other shapes to learn from."""
        return {c: self.quick[c] for c in search(self, _AT_ONCE[0], 0) if c in self.quick}

    def rounds(self, config):
        """A config that was too slow to race has its quick time, at the race's clocks."""
        count = len(next(iter(self._raced.values())))
        return self._raced.get(config) or [self.quick[config] * self._drift] * count

    def loss(self, config):
        return max(median(self.rounds(config)) / self._best - 1, 0)

    def promote(self, tried):
        times = {config: self.quick[config] for config in tried if config in self.quick}
        racers = finalists(times, [self.default])
        return judge({config: self.rounds(config) for config in racers}, self.default).config


def recordings(held_out, with_starts=True):
    found = (Recording(path, with_starts) for path in sorted(SWEEPS.glob("*.json")))
    return [recording for recording in found if recording.held_out == held_out]


def search(recording, at_once, seed, with_model=True, others=()):
    """The configs that a job without neighbours tries. Compiles end in an order set by `seed`."""
    tunable, shape, target = recording.tunable, recording.shape, recording.target
    earlier = [
        (other.shape, other.trials)
        for other in others
        if other.name != recording.name and (other.tunable, other.target) == (tunable, target)
    ]
    explorer = Explorer(
        recording.space,
        [recording.default],
        lambda _: True,
        Settings.trials,
        tunable.search_cost_model(shape, target) if with_model else None,
        nearest_first(tunable, shape, target, earlier),
    )
    draw, compiling, tried = random.Random(seed), [], []
    while not explorer.is_late(
        len(tried) * _TRIAL_SECONDS[recording.kernel] / Settings.job_seconds
    ):
        while len(compiling) < at_once and (config := explorer.ask()) is not None:
            compiling.append(config)
        if not compiling:
            break
        tried.append(config := compiling.pop(draw.randrange(min(len(compiling), 3))))
        explorer.tell(config, recording.quick.get(config), recording.binaries.get(config, ()))
    return tried


def searches(recording, repeats, **options):
    runs = product(_AT_ONCE, range(repeats))
    return [search(recording, at_once, seed, **options) for at_once, seed in runs]


def at_random(recording, seed):
    """For comparison: the same seeds, and working configs drawn blindly for the other trials."""
    drawn = random.Random(seed).sample(list(recording.quick), Settings.trials)
    tried = dict.fromkeys([recording.default, *recording.space.starts, *drawn])
    return list(tried)[: Settings.trials]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--held-out", action="store_true", help="in place of the open sweeps")
    parser.add_argument("--no-starts", action="store_true")
    parser.add_argument("--no-model", action="store_true", help="as for a kernel that has none")
    parser.add_argument("--other-shapes", action="store_true", help="learn from the other sweeps")
    options = parser.parse_args()
    replayed, others = recordings(options.held_out, not options.no_starts), []
    if options.other_shapes:
        others = replayed + (recordings(False, not options.no_starts) if options.held_out else [])
    print(f"{'% over the best':36} configs  default   starts   random   search    worst")
    rows = []
    for each in replayed:
        guided = searches(each, 10, with_model=not options.no_model, others=others)
        plans = [[each.default]], [[each.default, *each.space.starts]]
        plans += [at_random(each, seed) for seed in range(20)], guided
        losses = [[each.loss(each.promote(tried)) for tried in plan] for plan in plans]
        rows.append([*map(fmean, losses), max(losses[-1])])
        print(f"{each.name:36} {len(each.quick):7}", *(f"{100 * loss:8.1f}" for loss in rows[-1]))
    for summary in (fmean, max):
        columns = zip(*rows, strict=True)
        print(f"{summary.__name__:44}", *(f"{100 * summary(column):8.1f}" for column in columns))


if __name__ == "__main__":
    main()
