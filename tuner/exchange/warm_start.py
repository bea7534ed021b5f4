"""Warm starts: an engine's configs, translated, as first candidates for the search.

A file's name tells only a part of a shape, so they are stored under a partial key.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import product

from tuner.core import registry
from tuner.core.errors import quoted
from tuner.core.fields import Shape
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.db.results import Results
from tuner.exchange import tiles
from tuner.exchange.engine_files import (
    BUCKETS,
    MOE_KERNELS,
    FileName,
    Table,
    has_fused_shared_expert,
)
from tuner.exchange.files import Content, NotApplicable
from tuner.exchange.gpus import architecture_of

_NAMED_FIELDS = {
    **dict.fromkeys(MOE_KERNELS, ("m", "experts", "n", "quant")),
    "linear": ("m", "n", "k", "quant"),
}
# Typical values for what a name leaves out. They matter little to whether its tiles are allowed.
_UNNAMED_FIELDS: dict[str, Shape] = {
    **{name: {"k": 4096, "top_k": 1, "dtype": "bf16"} for name in MOE_KERNELS},
    "linear": {"dtype": "bf16"},
}


def warm_starts_for(results: Results, key: Key) -> list[Config]:
    partial = _partial_key(key.target, key.kernel, key.bucket)
    return list(dict.fromkeys(results.hints(key) + results.hints(partial)))


def translate(
    name: FileName, tables: Mapping[FileName, Table], target: Target | None, content: Content
) -> None:
    """Fills `content.hints`: for `target`, or else for the architecture of the GPU in the name."""
    if target is None:
        if (arch := architecture_of(name.device)) is None:
            raise NotApplicable(
                f"{quoted(name.device)} is no GPU that tuner knows; --target takes it anyway"
            )
        target = Target.parse(arch, need_units=False)
    up, down = (tables.get(replace(name, is_down=flag), tables[name]) for flag in (False, True))
    tunable, layers = registry.find(name.kernel), [dict(name.sizes)]
    if has_fused_shared_expert(experts := layers[0].get("experts", 0)):
        layers.append(layers[0] | {"experts": experts - 1})
    for layer, scheme, bucket in product(layers, name.schemes, BUCKETS):
        fields = {"m": bucket, **layer, **_UNNAMED_FIELDS[name.kernel], "quant": scheme.name}
        shape = tunable.shape(fields)
        for tokens in _token_counts(bucket, up):
            if name.kernel == "moe":
                pair = up[tokens], down[_nearest(tokens, down)]
                config = tiles.moe_config(*pair, scheme.name, target)
            elif name.kernel == "vllm-moe":
                config = tiles.int4_config(up[tokens], target)
            else:
                config = tiles.linear_config(up[tokens], scheme.name, target)
            if tunable.allows(config, shape, target):
                content.hints.append((_partial_key(str(target), name.kernel, shape), config))
            else:
                content.skipped[f"{name.kernel} cannot run the config on {target.arch}"] += 1


def _partial_key(target: str, kernel: str, bucket: Shape) -> Key:
    named = {name: bucket.get(name) for name in _NAMED_FIELDS.get(kernel, ())}
    return Key(target, kernel, json.dumps(named), "", "")


def _token_counts(bucket: int, table: Table) -> list[int]:
    """The bucket's two largest; without any, the one that the engine would take."""
    inside = sorted(tokens for tokens in table if bucket // 2 < tokens <= bucket)
    return inside[-2:] or [_nearest(bucket, table)]


def _nearest(tokens: int, table: Table) -> int:
    return min(table, key=lambda count: (abs(count - tokens), count))
