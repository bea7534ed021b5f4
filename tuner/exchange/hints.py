"""Starting points from an engine's file, whose name tells only a part of a shape."""

import json

from tuner.core.fields import Shape
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.db.results import Results

_NAMED_FIELDS = {"moe": ("m", "experts", "n", "quant"), "linear": ("m", "n", "k", "quant")}


def partial_key(target: str, kernel: str, bucket: Shape) -> Key:
    """What such hints are stored under. It stands for every shape that agrees with it."""
    named = {name: bucket.get(name) for name in _NAMED_FIELDS.get(kernel, ())}
    return Key(target, kernel, json.dumps(named), "", "")


def hints_for(results: Results, key: Key) -> list[Config]:
    partial = partial_key(key.target, key.kernel, key.bucket)
    return list(dict.fromkeys(results.hints(key) + results.hints(partial)))
