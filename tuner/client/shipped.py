"""The winners that ship in configs/winners/, one file for each target.

They were checked on another machine, perhaps with another kernel source or Triton build. So they
are only ever borrowed, as a neighbour's winner is.
"""

import json
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from tuner.client.log import warn_once
from tuner.client.snapshot import _NEIGHBOURS, Snapshot, _distance, _object
from tuner.core.errors import summary
from tuner.core.fields import Shape
from tuner.core.key import Key
from tuner.core.resources import shipped
from tuner.core.snapshot import Place, bucketed_fields, words_of
from tuner.core.space import TRITON, Config
from tuner.core.tunable import Tunable

FOLDER = shipped("configs") / "winners"

_FORMAT = ("tuner-winners", 1)
# In doublings: the next bucket of the same layer, or the same bucket of a similar layer.
_FARTHEST = 2.0


def configs_to_borrow(snapshot: Snapshot, tunable: Tunable, key: Key) -> Iterator[Config]:
    """Local and shipped winners of similar shapes, nearest first. They may not be allowed."""
    if not (found := _near_shipped(tunable, key)):
        return snapshot.neighbours(tunable, key)
    # The sort is stable, so a local winner goes before a shipped one that is as near.
    ranked = sorted([*_near_local(snapshot, tunable, key), *found], key=lambda each: each[0])
    return iter(dict.fromkeys(config for _, config in ranked))


def _near_shipped(tunable: Tunable, key: Key) -> list[tuple[float, Config]]:
    if _variable("TUNER_SHIPPED") in ("0", "false", "no", "off"):
        return []
    if not (winners := _read(FOLDER, key.target).get(key.kernel)):
        return []
    shape, bucketed, found = key.bucket, bucketed_fields(tunable), []
    words, triton_only = words_of(shape), _variable("TUNER_BACKENDS") == TRITON
    for other, config in winners:
        # A field that the kernel has gained since then is no difference.
        if any(other.get(name, word) != word for name, word in words):
            continue
        distance = _distance(shape, other, bucketed)
        if distance is not None and distance <= _FARTHEST:
            found.append((distance, config))
    return [each for each in found if not triton_only or each[1].backend == TRITON]


def _near_local(snapshot: Snapshot, tunable: Tunable, key: Key) -> Iterator[tuple[float, Config]]:
    shape, bucketed = key.bucket, bucketed_fields(tunable)
    for target, other, text in snapshot._rows(_NEIGHBOURS, Place.of(key, bucketed)._asdict()):
        distance, config = _distance(shape, _object(other) or {}, bucketed), _object(text)
        if distance is not None and config is not None:
            yield distance + 0.5 * (target != key.target), Config(config)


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
