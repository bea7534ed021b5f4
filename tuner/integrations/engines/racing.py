"""Races tuner's winners against the engine's own kernel, on the loaded model's weights.

It is done in the server, since only that can launch whatever the engine chose. Both sides are what
it would launch anyway. The times are kept in the home, where all ranks and later starts read them.
"""

import gc
import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import torch

from tuner import client
from tuner.core.home import write_atomically
from tuner.core.key import Key, digest
from tuner.integrations.engines.incumbent import note
from tuner.integrations.engines.served import Contest, Served
from tuner.integrations.engines.workload import Workload
from tuner.kernels.runtime.family import Family
from tuner.kernels.runtime.plan import Call
from tuner.worker import measure

_FOLDER = "races"
_SHARE = 0.15  # of the time for tuning: for the races, and again for the engine's own kernel
_MARGIN = 1.02  # by which a race must go against what serves without one


class _Heat(NamedTuple):
    """One bucket of the layers that make the same calls."""

    served: Served
    contests: list[Contest]
    key: Key
    sizes: list[int]  # both ends, since an engine may change kernels in between
    record: Path | None  # None while tuner has no winner here


class Reserve(NamedTuple):
    """Seconds that tuning leaves."""

    races: float
    incumbents: float  # after the races, to tune the engine's Triton kernel where it stays
    spare: float  # for both, where measurements favour tuner's kernel: first winners may use it up


def reserve(workload: Workload, seconds: float) -> Reserve:
    contests, share = [first for _, (first, *_) in workload.contests()], _SHARE * seconds
    theirs = [each for each in contests if not each.unraced]
    needed, wanted = (
        (share * bool(some), share * any(each.is_triton for each in some))
        for some in (theirs, contests)
    )
    return Reserve(*needed, sum(wanted) - sum(needed))


def pending(workload: Workload, budget: float) -> list[tuple[Family, Call]]:
    """Tuner's calls in the races still to be run, unless this budget has run out on them."""
    if _attempt(workload, budget).exists():
        return []
    return [
        (heat.served.tunable, call)
        for heat in _heats(workload)
        if heat.record and not heat.record.exists()
        for rows in heat.sizes
        for call in heat.served.calls_at(rows)
    ]


def run(workload: Workload, device: torch.device, budget: float, deadline: float) -> None:
    """The smallest sizes first. Other ranks do the same, and each skips what another has done.

    The engine's kernel may compile in a race, which cannot be stopped. So none is begun unless
    there is time for the longest so far.
    """
    longest = 0.0
    client.current().home.folder(_FOLDER)
    try:
        for heat in sorted(_heats(workload), key=lambda heat: heat.sizes):
            began = time.monotonic()
            if heat.record and not heat.record.exists() and began + longest < deadline:
                times = {rows: _race(heat, rows, device) for rows in heat.sizes}
                write_atomically(heat.record, json.dumps(times))
                longest = max(longest, time.monotonic() - began)
    finally:
        _attempt(workload, budget).touch()
        measure.release()
        gc.collect()
        torch.cuda.empty_cache()


def read_verdicts(workload: Workload) -> None:
    """Give each layer those that are stored."""
    for _, contests in workload.contests():
        for each in contests:
            each.raced.clear()
    for heat in _heats(workload):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            times = json.loads(heat.record.read_bytes()).values() if heat.record else ()
            ratio = max(each["ours"] / each["theirs"] for each in times)
            has_won = ratio < (_MARGIN if heat.contests[0].unraced else 1 / _MARGIN)
            for each in heat.contests:
                each.raced[heat.key.bucket["m"]] = has_won


def settle(workload: Workload) -> None:
    """Once no rank is racing."""
    read_verdicts(workload)
    for layer, (contest, *others) in workload.contests():
        for each in (contest, *others):
            each.is_settled = True
        if raced := sorted(contest.raced.items()):
            kept = ", ".join(str(top) for top, is_ours in raced if not is_ours)
            race = f"{contest.incumbent} was raced in {len(raced)} buckets of {contest.label}"
            outcome = f"keeps those of {kept} rows" if kept else "keeps none"
            note(layer.served.part, f"{race}, and {outcome}")


@torch.inference_mode()
def warm_incumbents(workload: Workload) -> None:
    """Triton specializes on multiples of 16, and engines change tiles between powers of two."""
    for layer, (contest, *_) in workload.contests():
        tops, most = layer.limits.token_counts(), layer.limits.max_num_batched_tokens
        for rows in {n for top in tops for n in (top, top - 1, top // 2 + 1, top * 3 // 4)}:
            if contest.is_triton and 0 < rows <= most and not contest.is_ours(rows):
                contest.rivals_at(rows).theirs()


def _heats(workload: Workload) -> Iterator[_Heat]:
    session = client.current()
    for layer, contests in workload.contests():
        tunable, contest = layer.served.tunable, contests[0]
        for key, top in workload.tokens_by_key(layer, layer.limits.token_counts()).items():
            snapshot, sizes = session.snapshot(), sorted({tunable.low_end(key.bucket)["m"], top})
            winner = snapshot.winner(key)
            name = digest(key, winner, snapshot.overrides(key), contest.incumbent, sizes)
            record = None if winner is None else session.home.root / _FOLDER / f"{name}.json"
            yield _Heat(layer.served, contests, key, sizes, record)


def _attempt(workload: Workload, budget: float) -> Path:
    records = [heat.record for heat in _heats(workload)]
    return client.current().home.root / _FOLDER / digest(records, budget)


@torch.no_grad()
def _race(heat: _Heat, rows: int, device: torch.device) -> dict[str, float]:
    """The layers take turns, so that their weights are not in the cache."""
    count = measure.cold_set_count(heat.served.tunable.cost(heat.key.bucket).bytes, device.type)
    rivals = [each.rivals_at(rows) for each in islice(cycle(heat.contests), count)]

    def timer(calls: list[Callable[[], object]]) -> measure.Timer:
        return measure.timer_for(lambda call: call(), calls, device.type)

    ours, theirs = map(list, zip(*rivals, strict=True))
    return measure.medians({"ours": timer(ours), "theirs": timer(theirs)})
