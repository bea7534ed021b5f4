"""What a key without a winner borrows: local winners, and those that ship in configs/winners/.

Shipped winners were checked on another machine, perhaps with another kernel source or Triton
build. So they are only ever borrowed, as a neighbour's winner is.
"""

import heapq
import json
import os
from collections.abc import Iterator
from functools import cache, lru_cache
from operator import itemgetter
from pathlib import Path

from tuner.client.log import warn_once
from tuner.client.neighbours import Candidate, WinnerIndex, distance, sizes_of
from tuner.core.errors import summary
from tuner.core.fields import Shape
from tuner.core.key import Key
from tuner.core.resources import shipped
from tuner.core.snapshot import bucketed_fields, words_of
from tuner.core.space import TRITON, Config, Overrides, Space, read_overrides
from tuner.core.target import Target
from tuner.core.tunable import Tunable

FOLDER = shipped("configs") / "winners"

_FORMAT = ("tuner-winners", 1)
# In doublings: the next bucket of the same layer, or the same bucket of a similar layer.
_MAX_DISTANCE = 2.0

_Shipped = tuple[Shape, Config, Overrides]


def stock_config(tunable: Tunable, shape: Shape, target: Target) -> Config | None:
    stock = tunable.stock_library(shape, target)
    return None if stock is None or _variable("TUNER_BACKENDS") == TRITON else stock


def candidates(
    winners: WinnerIndex, tunable: Tunable, key: Key, only_trusted: bool = False
) -> Iterator[Candidate]:
    """Local and shipped winners, nearest first. `Tunable.problem` may still forbid them.

    Those of other shapes must pass this shape's `Space.keep`. Nothing is read or built before it
    is needed, since a miss mostly takes the first.
    """
    seen: set[Config] = set()
    space, bucket = None, key.bucket
    # The merge is stable, so a local winner goes before a shipped one that is as near.
    local, shipped = winners.by_distance(tunable, key), _near_shipped(tunable, key, bucket)
    for each in heapq.merge(local, shipped, key=itemgetter(0)) if shipped else local:
        if each.config in seen:
            continue
        if only_trusted and not (each.is_own or tunable.trusts_winner_of(bucket, each.shape)):
            continue
        if each.is_own or (space := space or _space_of(tunable, key)).admits(each.config):
            seen.add(each.config)
            yield each


def _space_of(tunable: Tunable, key: Key) -> Space:
    try:
        return tunable.space(key.bucket, Target.parse(key.target))
    except Exception:  # an autotuned kernel has a space only where its call is recorded
        return Space({})


def _near_shipped(tunable: Tunable, key: Key, shape: Shape) -> list[Candidate]:
    if _variable("TUNER_SHIPPED") in ("0", "false", "no", "off"):
        return []
    sizes, found = sizes_of(shape, bucketed_fields(tunable)), []
    for other, config, overrides in _alike(FOLDER, key.target, key.kernel, tuple(words_of(shape))):
        if (apart := distance(sizes, other, 2**_MAX_DISTANCE)) is not None:
            is_own = not apart and all(other.get(name, its) == its for name, its in shape.items())
            found.append(Candidate(apart, config, is_own, other, overrides if is_own else ()))
    if found and _variable("TUNER_BACKENDS") == TRITON:
        found = [
            each._replace(overrides=tuple(o for o in each.overrides if o.config.backend == TRITON))
            for each in found
            if each.config.backend == TRITON
        ]
    return sorted(found, key=itemgetter(0))


@lru_cache
def _alike(
    folder: Path, target: str, kernel: str, words: tuple[tuple[str, object], ...]
) -> list[_Shipped]:
    """A field that the kernel has gained since then is no difference."""
    return [
        (shape, config, overrides)
        for shape, config, overrides in _read(folder, target).get(kernel, ())
        if all(shape.get(name, word) == word for name, word in words)
    ]


@cache
def _read(folder: Path, target: str) -> dict[str, list[_Shipped]]:
    """By kernel. A damaged file costs one warning, and none of it is used."""
    path = folder / f"{target.replace(':', '-')}.json"
    winners: dict[str, list[_Shipped]] = {}
    try:
        document = json.loads(path.read_bytes())
        if (document["format"], document["version"]) != _FORMAT:
            raise ValueError("it is not in this release's format")
        for entry in document["winners"]:
            if entry["target"] == target:
                overrides = read_overrides(entry.get("overrides"))
                winner = {**entry["shape"]}, Config({**entry["config"]}), overrides
                winners.setdefault(entry["kernel"], []).append(winner)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        warn_once(f"the shipped winners in {path} are unreadable: {summary(error)}")
        return {}
    return winners


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
