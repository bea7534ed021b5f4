"""The format of vLLM's and SGLang's config files: a name that tells the layer, and a table."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from tuner.core.dtypes import DTYPES, FLOATS, SPELLINGS
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Flag, Shape, Size
from tuner.exchange import tiles
from tuner.exchange.files import Content, NotApplicable
from tuner.exchange.tiles import EngineConfig
from tuner.kernels.quant.base import QuantScheme
from tuner.kernels.quant.packing import INT4_GROUPS
from tuner.kernels.quant.scheme import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, UNQUANTIZED, scheme_of

Engine = Literal["vllm", "sglang"]
Table = dict[int, EngineConfig]  # by token count

BUCKETS = tuple(2**power for power in range(15))
MOE_KERNELS = ("moe", "vllm-moe")
# Those that file names tell.
ENGINE_SCHEMES = (UNQUANTIZED, FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK, *INT4_GROUPS.values())
MAX_JSON_VALUES = 200_000

_MAX_ENTRIES = 4096
_NUMBERS = (
    *tiles.BLOCKS,
    "GROUP_SIZE_M",
    "num_warps",
    "num_stages",
    "waves_per_eu",
    "matrix_instr_nonkdim",
    "kpack",
)
_FIELDS = {field.name.lower(): field for field in (*map(Size, _NUMBERS), Flag("USE_TMA"))}
_NAME_PART = re.compile(r"([a-z_]+)=(\[[^\]]*\]|[^,]*)")
_SIZES = {"moe": {"e": "experts", "n": "n"}, "linear": {"n": "n", "k": "k"}}
_FP8, _INT4 = "fp8_w8a8", "int4_w4a16"


@dataclass(frozen=True)
class FileName:
    """What a file's name says. A file for the down GEMM goes with the same name without it."""

    kernel: str
    sizes: tuple[tuple[str, int], ...]
    device: str
    schemes: tuple[QuantScheme, ...]
    is_down: bool

    @classmethod
    def parse(cls, file_name: str) -> "FileName | None":
        """None if it is no engine's. Raises NotApplicable if tuner has no such kernel."""
        stem = re.sub(r"( \([0-9]+\))?\.json$", "", file_name.lower())
        parts = dict(_NAME_PART.findall(stem.removesuffix("_down")))
        kernel = "moe" if "e" in parts else "linear"
        if not {*_SIZES[kernel], "device_name"} <= parts.keys():
            return None
        if (backend := parts.get("backend", "triton")) != "triton":
            raise NotApplicable(f"it is for the {backend} backend, not for a Triton kernel")
        sizes = tuple(
            (ours, Size(theirs.upper(), least=1).parse(parts[theirs]))
            for theirs, ours in _SIZES[kernel].items()
        )
        if kernel == "moe" and parts.get("dtype") == _INT4:  # its name does not tell the group
            kernel, schemes = "vllm-moe", _int4_schemes(dict(sizes)["n"])
        else:
            schemes = _schemes(parts)
        return cls(kernel, sizes, parts["device_name"], schemes, stem.endswith("_down"))


def _int4_schemes(n: int) -> tuple[QuantScheme, ...]:
    if schemes := tuple(scheme for scheme in INT4_GROUPS.values() if scheme.divides(n)):
        return schemes
    raise NotApplicable(f"no group of {_INT4} that tuner knows divides N={n}")


def _schemes(parts: dict[str, str]) -> tuple[QuantScheme, ...]:
    dtype = parts.get("dtype", "")
    if not dtype or SPELLINGS.get(dtype, dtype) in FLOATS:
        return (UNQUANTIZED,)
    if dtype == f"{_FP8}_channelwise":  # SGLang's GEMM
        return (FP8_CHANNEL,)
    if dtype != _FP8:
        raise NotApplicable(f"tuner has no kernel for {dtype}")
    if block := list(map(int, re.findall(r"[0-9]{1,9}", parts.get("block_shape", "")))):
        if block != [FP8_BLOCK.block] * 2:
            raise NotApplicable(f"tuner has no kernel for fp8 in blocks of {block}")
        return (FP8_BLOCK,)
    per_channel = Flag("per_channel_quant").parse(parts.get("per_channel_quant", False))
    return (FP8_CHANNEL,) if per_channel else (FP8_TENSOR, FP8_CHANNEL)


def moe_stems(engine: Engine, shape: Shape, device: str) -> list[str]:
    """The layer's own file name without its suffix, then the others that the engine may open."""
    scheme, tail = scheme_of(shape), f"N={shape['n']},device_name={device}"
    if scheme.is_quantized:  # for int4, N counts weights and not bytes, and no group is named
        tail += f",dtype={_INT4 if scheme.is_packed else _FP8}"
    elif DTYPES[shape["dtype"]].bits == 32:
        tail += f",dtype={DTYPES[shape['dtype']].torch}"
    if scheme.block:
        space = " " if engine == "sglang" else ""
        tail += f",block_shape=[{scheme.block},{space}{scheme.block}]"
    experts, tails = [shape["experts"]], [tail]
    if engine == "sglang":
        if scheme.per_channel:  # only some releases ask for this name
            tails.insert(0, f"{tail},per_channel_quant=True")
        if not has_fused_shared_expert(shape["experts"]):
            experts.append(shape["experts"] + 1)
    return [f"E={count},{tail}" for count in experts for tail in tails]


def has_fused_shared_expert(experts: int) -> bool:
    """SGLang appends a shared expert to the routed ones, whose count is even: 256 becomes 257."""
    return experts > 1 and experts % 2 == 1


def looks_like_table(document: Any) -> bool:
    return isinstance(document, dict) and any(key.strip().isdigit() for key in document)


def read_table(document: Any, name: FileName, content: Content) -> Table:
    if not looks_like_table(document):
        raise BadInput("it must be an object that maps token counts to configs")
    if len(document) > _MAX_ENTRIES:
        raise BadInput(f"it is too large: the limit is {_MAX_ENTRIES} token counts")
    table: Table = {}
    for key, entry in document.items():
        if key.strip().lower() != "triton_version":
            with content.entry(f"entry {quoted(key)}"):
                tokens = Size("a token count", least=1).parse(key)
                table[tokens] = _config(entry, name)
    if not table:
        raise BadInput(content.faults[0]) if content.faults else NotApplicable(*content.skipped)
    return table


def _config(entry: Any, file: FileName) -> EngineConfig:
    if not isinstance(entry, dict):
        raise BadInput(f"a config must be an object, not {quoted(entry)}".replace("None", "null"))
    config = {
        field.name: field.parse(value)
        for name, value in entry.items()
        if (field := _FIELDS.get(name.strip().lower())) and value is not None
    }
    if not config.keys() & {*tiles.BLOCKS}:  # a `_down` entry may set only USE_TMA
        raise NotApplicable("no block sizes are given")
    if file.kernel == "vllm-moe" and config.keys().isdisjoint(tiles.BLOCKS[1:]):
        return config  # its launcher chooses those two
    if missing := [name for name in tiles.BLOCKS if name not in config]:
        raise BadInput(f"it lacks {missing[0]}")
    return config
