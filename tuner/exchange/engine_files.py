"""Reads vLLM's and SGLang's config files. Their configs become starting points, never winners."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tuner.core import registry
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Flag, Size
from tuner.core.target import Target
from tuner.exchange import tiles
from tuner.exchange.cards import architecture_of
from tuner.exchange.files import Content, NotApplicable
from tuner.exchange.hints import partial_key
from tuner.exchange.tiles import EngineConfig
from tuner.kernels.quant.scheme import BLOCK

Table = dict[int, EngineConfig]  # by token count

BUCKETS = tuple(2**power for power in range(15))
_MOST_ENTRIES = 4096
_NUMBERS = (
    *tiles.BLOCKS,
    "num_warps",
    "num_stages",
    "waves_per_eu",
    "matrix_instr_nonkdim",
    "kpack",
)
_SPELLINGS = {name.lower(): name for name in (*_NUMBERS, "USE_TMA")}
_NAME_PART = re.compile(r"([a-z_]+)=(\[[^\]]*\]|[^,]*)")
_UNQUANTIZED = ("", "bf16", "bfloat16", "fp16", "float16", "float32")
# A MoE file does not name these. They matter little to whether its tiles are allowed.
_TYPICAL_MOE = {"k": 4096, "top_k": 1}


@dataclass(frozen=True)
class Name:
    """What a file's name says. A file for the down GEMM goes with the same name without it."""

    kernel: str
    sizes: tuple[tuple[str, int], ...]
    device: str
    dtype: str
    block: tuple[int, ...]
    per_channel: bool
    backend: str
    down: bool

    @classmethod
    def parse(cls, file_name: str) -> "Name | None":
        stem = re.sub(r"( \([0-9]+\))?\.json$", "", file_name.lower())
        parts = dict(_NAME_PART.findall(stem.removesuffix("_down")))
        if not {"n", "device_name"} <= parts.keys() or not parts.keys() & {"e", "k"}:
            return None
        kernel, names = (
            ("moe", {"e": "experts", "n": "n"})
            if "e" in parts
            else ("linear", {"n": "n", "k": "k"})
        )
        return cls(
            kernel,
            tuple(
                (ours, Size(its.upper(), least=1).parse(parts[its])) for its, ours in names.items()
            ),
            parts["device_name"],
            parts.get("dtype", ""),
            tuple(map(int, re.findall(r"[0-9]{1,9}", parts.get("block_shape", "")))),
            Flag("per_channel_quant").parse(parts.get("per_channel_quant", False)),
            parts.get("backend", "triton"),
            stem.endswith("_down"),
        )

    def quants(self) -> tuple[str, ...]:
        if self.backend != "triton":
            raise NotApplicable(f"it is for the {self.backend} backend, not for a Triton kernel")
        if self.dtype in _UNQUANTIZED:
            return ("none",)
        if self.dtype != "fp8_w8a8":
            raise NotApplicable(f"tuner has no kernel for {self.dtype}")
        if self.block not in ((), (BLOCK, BLOCK)):
            raise NotApplicable(f"tuner has no kernel for fp8 in blocks of {list(self.block)}")
        if self.block:
            return ("fp8_block",)
        return ("fp8_channel",) if self.per_channel else ("fp8_tensor", "fp8_channel")


def looks_like_table(document: Any) -> bool:
    return isinstance(document, dict) and any(key.strip().isdigit() for key in document)


def read_table(document: Any, content: Content) -> Table:
    """Entries without tiles are counted as skipped."""
    if not looks_like_table(document):
        raise BadInput("it must be an object that maps token counts to configs")
    if len(document) > _MOST_ENTRIES:
        raise BadInput(f"it is too large: the limit is {_MOST_ENTRIES} token counts")
    table: Table = {}
    for key, entry in document.items():
        if key.strip().lower() == "triton_version":
            continue
        tokens = Size("a token count", least=1).parse(key)
        try:
            config = _config(entry)
        except BadInput as error:
            raise BadInput(f"at {tokens} tokens: {error}") from None
        if all(name in config for name in tiles.BLOCKS):
            table[tokens] = config
        else:
            content.skipped["no block sizes are given"] += 1
    return table


def _config(entry: Any) -> EngineConfig:
    if not isinstance(entry, dict):
        raise BadInput(f"a config must be an object, not {quoted(entry)}")
    named = ((_SPELLINGS.get(name.strip().lower()), value) for name, value in entry.items())
    return {
        name: (Size(name) if name in _NUMBERS else Flag(name)).parse(value)
        for name, value in named
        if name and value is not None
    }


def add_hints(
    name: Name, tables: Mapping[Name, Table], target: Target | None, content: Content
) -> None:
    """For `target`, or else for the architecture of the card that the name gives."""
    quants, own = name.quants(), tables[name]
    if target is None:
        if (arch := architecture_of(name.device)) is None:
            raise NotApplicable(
                f"{quoted(name.device)} is no card that tuner knows; --target takes it anyway"
            )
        target = Target.parse(arch, need_units=False)
    if not own:
        raise NotApplicable("it gives no block sizes")
    up, down = (tables.get(replace(name, down=flag)) or own for flag in (False, True))
    tunable, unnamed = registry.find(name.kernel), _TYPICAL_MOE if name.kernel == "moe" else {}
    for quant in quants:
        for bucket in BUCKETS:
            fields = {"m": bucket, **dict(name.sizes), **unnamed, "dtype": "bf16", "quant": quant}
            shape = tunable.shape(fields)
            for tokens in _counts_for(bucket, up):
                if name.kernel == "moe":
                    pair = up[tokens], down[_nearest(tokens, down)]
                    config = tiles.moe_config(*pair, quant, target)
                else:
                    config = tiles.linear_config(up[tokens], quant, target)
                if tunable.allows(config, shape, target):
                    content.hints.append((partial_key(str(target), name.kernel, shape), config))
                else:
                    content.skipped[f"tuner's kernel cannot run the config on {target.arch}"] += 1


def _counts_for(bucket: int, table: Table) -> list[int]:
    """The bucket's two largest; without any, the one that the engine would take."""
    inside = sorted(tokens for tokens in table if bucket // 2 < tokens <= bucket)
    return inside[-2:] or [_nearest(bucket, table)]


def _nearest(tokens: int, table: Table) -> int:
    return min(table, key=lambda count: (abs(count - tokens), count))
