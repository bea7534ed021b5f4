"""The winners that ship in configs/winners/, one file for each target.

They were checked on another machine, perhaps with another kernel source or Triton build. So they
are only ever borrowed, as a neighbour's winner is.
"""

import json
import os
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

from tuner.client.log import warn_once
from tuner.client.snapshot import Snapshot, distance
from tuner.core.errors import summary
from tuner.core.fields import Shape
from tuner.core.key import Key
from tuner.core.resources import shipped
from tuner.core.snapshot import bucketed_fields, words_of
from tuner.core.space import TRITON, Config
from tuner.core.tunable import Tunable

FOLDER = shipped("configs") / "winners"

_FORMAT = ("tuner-winners", 1)
# In doublings: the next bucket of the same layer, or the same bucket of a similar layer.
_FARTHEST = 2.0


def configs_to_borrow(snapshot: Snapshot, tunable: Tunable, key: Key) -> Iterator[Config]:
    """Local and shipped winners of similar shapes, nearest first. They may not be allowed."""
    found = [*snapshot.by_distance(tunable, key), *_near_shipped(tunable, key)]
    # The sort is stable, so a local winner goes before a shipped one that is as near.
    return iter(dict.fromkeys(config for _, config in sorted(found, key=lambda each: each[0])))


def _near_shipped(tunable: Tunable, key: Key) -> Iterator[tuple[float, Config]]:
    if _variable("TUNER_SHIPPED") in ("0", "false", "no", "off"):
        return
    shape, bucketed = key.bucket, bucketed_fields(tunable)
    triton_only = _variable("TUNER_BACKENDS") == TRITON
    for other, config in _alike(FOLDER, key.target, key.kernel, tuple(words_of(shape))):
        apart = distance(shape, other, bucketed)
        if (
            apart is not None
            and apart <= _FARTHEST
            and (config.backend == TRITON or not triton_only)
        ):
            yield apart, config


@lru_cache
def _alike(
    folder: Path, target: str, kernel: str, words: tuple[tuple[str, object], ...]
) -> list[tuple[Shape, Config]]:
    """A field that the kernel has gained since then is no difference."""
    return [
        (shape, config)
        for shape, config in _read(folder, target).get(kernel, ())
        if all(shape.get(name, word) == word for name, word in words)
    ]


@cache
def _read(folder: Path, target: str) -> dict[str, list[tuple[Shape, Config]]]:
    """By kernel. A damaged file costs one warning, and none of it is used."""
    path = folder / f"{target.replace(':', '-')}.json"
    winners: dict[str, list[tuple[Shape, Config]]] = {}
    try:
        document = json.loads(path.read_bytes())
        if (document["format"], document["version"]) != _FORMAT:
            raise ValueError("it is not in this release's format")
        for entry in document["winners"]:
            if entry["target"] == target:
                winner = {**entry["shape"]}, Config({**entry["config"]})
                winners.setdefault(entry["kernel"], []).append(winner)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        warn_once(f"the shipped winners in {path} are unreadable: {summary(error)}")
        return {}
    return winners


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
