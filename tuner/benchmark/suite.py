"""The benchmark's cases: layers and batches of public models."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tuner.core import registry
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape, shape_text
from tuner.core.key import Key
from tuner.core.target import Target
from tuner.kernels.quant.scheme import scheme_of

KERNELS = ("linear", "attention", "moe")
GROUPS = tuple(f"{kernel}-{phase}" for kernel in KERNELS for phase in ("decode", "prefill"))

Sequences = tuple[int, int, int]  # how many, and the queries and keys of each

_MAX_DECODE_TOKENS = 128

_LINEAR_ROWS = (2, 16, 128, 4096)
_LINEAR_LAYERS = {  # n, k
    "Qwen2.5-0.5B gate_up": (2 * 4864, 896),
    "Qwen2.5-0.5B down": (896, 4864),
    "Qwen3-8B qkv": ((32 + 2 * 8) * 128, 4096),
    "Qwen3-8B down": (4096, 12288),
    "Qwen3-235B tp4 qkv": ((64 + 2 * 4) * 128 // 4, 4096),
}
_MOE_TOKENS = (1, 16, 128, 1024, 4096)
_MOE_LAYERS = {  # experts, n, k, top-k
    "Qwen3-235B tp4": (128, 1536 // 4, 4096, 8),
    "Qwen3-30B-A3B": (128, 768, 2048, 8),
    "Mixtral-8x7B tp2": (8, 14336 // 2, 4096, 2),
    "DeepSeek-V2-Lite": (64, 1408, 2048, 6),
    "Qwen3-Next tp4": (512, 512 // 4, 2048, 10),
}
# Heads, KV heads, head size.
_QWEN3, _QWEN25, _R1, _STABLELM = (32, 8, 128), (14, 2, 64), (12, 2, 128), (32, 32, 80)


class Case(NamedTuple):
    group: str
    name: str
    size: str  # tells apart the cases of one name
    kernel: str
    shape: Shape
    batch: Sequence[Sequences] = ()  # attention's lengths; without them, those that tuning uses

    @property
    def is_quantized(self) -> bool:
        return "quant" in self.shape and scheme_of(self.shape).is_quantized

    def key(self, target: Target) -> Key:
        return Key.of(registry.find(self.kernel), self.shape, target)

    def __str__(self) -> str:
        return f"{self.name}, {self.size}"


def full_suite() -> list[Case]:
    return [*_linear_cases(), *_attention_cases(), *_moe_cases()]


def short_suite() -> list[Case]:
    """One case of each group, which any card has the memory for."""
    projection, experts = "Qwen3-8B qkv", "Qwen3-30B-A3B"
    return [
        *(linear_case(projection, m, *_LINEAR_LAYERS[projection]) for m in (16, 4096)),
        attention_case("Qwen3-8B", _QWEN3, (16, 1, 2048)),
        attention_case("Qwen3-8B", _QWEN3, (1, 4096, 4096)),
        *(moe_case(experts, m, *_MOE_LAYERS[experts]) for m in (16, 1024)),
    ]


def tiny_suite() -> list[Case]:
    """One case of each group, for Triton's interpreter."""
    return [
        linear_case("tiny", 2, 32, 64, "fp16"),
        linear_case("tiny", 130, 32, 64, "fp16"),
        attention_case("tiny", (4, 2, 16), (1, 1, 40), (2, 1, 9), dtype="fp16"),
        attention_case("tiny window", (2, 1, 16), (1, 24, 40), window=20, dtype="fp16"),
        moe_case("tiny", 2, 4, 16, 32, 2, "fp16"),
        moe_case("tiny", 130, 4, 16, 32, 2, "fp16"),
    ]


def own_case(kernel: str, shape: Shape) -> Case:
    if kernel not in KERNELS:
        raise BadInput(f"only {', '.join(KERNELS)} have peers to compare with, not {kernel}")
    if empty := next(
        (n for n in ("m", "n", "k", "seqs", "q_len", "kv_len") if shape.get(n) == 0), ""
    ):
        raise BadInput(f"with {empty}=0 there is nothing to time")
    return Case(kernel, kernel, shape_text(shape), kernel, shape)


def select(cases: Iterable[Case], only: Sequence[str]) -> list[Case]:
    """Those of the kernels and groups that `only` names, or all."""
    wanted = {name.strip().lower().replace("_", "-") for name in only}
    if unknown := sorted(wanted - {*KERNELS, *GROUPS}):
        known = ", ".join((*KERNELS, *GROUPS))
        raise BadInput(f"--only takes one of {known}, not {quoted(unknown[0])}")
    return [case for case in cases if not wanted or wanted & {case.kernel, case.group}]


def _linear_cases() -> Iterator[Case]:
    for name, sizes in _LINEAR_LAYERS.items():
        yield from (linear_case(name, m, *sizes) for m in _LINEAR_ROWS)


def _moe_cases() -> Iterator[Case]:
    for name, sizes in _MOE_LAYERS.items():
        yield from (moe_case(name, m, *sizes) for m in _MOE_TOKENS)


def _attention_cases() -> Iterator[Case]:
    yield attention_case("Qwen3-8B", _QWEN3, (1, 1, 8192))
    yield attention_case("Qwen3-8B", _QWEN3, (16, 1, 2048))
    yield attention_case("Qwen3-8B", _QWEN3, (128, 1, 1024))
    yield attention_case("Qwen3-8B ragged", _QWEN3, (1, 1, 32768), (31, 1, 500))
    yield attention_case("Qwen2.5-0.5B", _QWEN25, (8, 1, 4096))
    yield attention_case("R1-Distill-1.5B window", _R1, (32, 1, 8192), window=4096)
    yield attention_case("StableLM-3B", _STABLELM, (16, 1, 2048))
    yield attention_case("DFlash draft block", _QWEN3, (8, 16, 4096), causal=False)
    yield attention_case("Qwen3-8B", _QWEN3, (1, 4096, 4096))
    yield attention_case("Qwen3-8B", _QWEN3, (8, 512, 512))
    yield attention_case("Qwen3-8B chunk and decodes", _QWEN3, (1, 1024, 8192), (32, 1, 2048))
    yield attention_case("R1-Distill-1.5B window", _R1, (1, 8192, 8192), window=4096)
    yield attention_case("StableLM-3B", _STABLELM, (2, 2048, 2048))
    yield attention_case("Qwen3-VL vision", (16, 16, 72), (1, 4096, 4096), causal=False)


def linear_case(name: str, m: int, n: int, k: int, dtype: str = "bf16") -> Case:
    return _by_tokens("linear", f"{name} ({n} × {k})", m=m, n=n, k=k, dtype=dtype)


def moe_case(
    name: str, m: int, experts: int, n: int, k: int, top_k: int, dtype: str = "bf16"
) -> Case:
    label = f"{name} ({experts}, {n}, {k}, {top_k})"
    return _by_tokens("moe", label, m=m, experts=experts, n=n, k=k, top_k=top_k, dtype=dtype)


def _by_tokens(kernel: str, name: str, **fields: Any) -> Case:
    phase = "decode" if fields["m"] <= _MAX_DECODE_TOKENS else "prefill"
    shape = registry.find(kernel).shape(fields)
    return Case(f"{kernel}-{phase}", name, str(fields["m"]), kernel, shape)


def attention_case(
    name: str, heads: tuple[int, int, int], *batch: Sequences, **others: Any
) -> Case:
    counts, queries, keys = zip(*batch, strict=True)
    fields = {
        "seqs": sum(counts),
        "q_len": max(queries),
        "kv_len": max(keys),
        "q_tokens": sum(count * q_len for count, q_len, _ in batch),
        **dict(zip(("heads", "kv_heads", "head_dim"), heads, strict=True)),
        "dtype": "bf16",
    }
    shape = registry.find("attention").shape(fields | others)
    phase = "decode" if shape["batch"] == "decode" else "prefill"
    label = "{} ({} / {} × {})".format(name, *heads)
    size = " + ".join("{} × ({} / {})".format(*sequences) for sequences in batch)
    return Case(f"attention-{phase}", label, size, "attention", shape, batch)
