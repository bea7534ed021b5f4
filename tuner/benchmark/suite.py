"""The benchmark's cases: layers and batches of public models."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from tuner.core import registry
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape, shape_text
from tuner.core.key import Key
from tuner.core.target import Target
from tuner.kernels.attention.config import is_latent

KERNELS = ("linear", "attention", "moe")
ALL = "all"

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
_MIDDLE_ROWS = (80, 224, 560)
_MIDDLE_LAYERS = {
    "Llama-3.1-8B o": (4096, 4096),
    "Llama-3.1-8B gate_up": (2 * 14336, 4096),
    "Qwen3-4B down": (2560, 9728),
    "Llama-3.3-70B tp4 qkv": ((64 + 2 * 8) * 128 // 4, 8192),
}
_QUANTIZED_LINEAR_LAYERS = (  # quant, name, n, k
    ("fp8_block", "Qwen3-8B gate_up", 2 * 12288, 4096),
    ("fp8_block", "Qwen3-235B tp4 o", 4096, 64 * 128 // 4),
    ("fp8_block", "DeepSeek-V3 tp8 q_b", 128 * 192 // 8, 1536),
    ("int4_g128", "Llama-3.1-8B gate_up", 2 * 14336, 4096),
    ("int4_g128", "Llama-3.3-70B tp2 down", 8192, 28672 // 2),
    ("int4_g32", "Qwen3-4B qkv", (32 + 2 * 8) * 128, 2560),
    ("nvfp4", "Qwen3-14B gate_up", 2 * 17408, 5120),
    ("nvfp4", "Llama-3.3-70B tp2 o", 8192, 8192 // 2),
)
_QUANTIZED_MOE_LAYERS = (  # quant, activation, name, experts, n, k, top-k
    ("fp8_block", "silu", "Qwen3-30B-A3B", 128, 768, 2048, 8),
    ("fp8_block", "silu", "DeepSeek-V3 tp8", 256, 2048 // 8, 7168, 8),
    ("mxfp4", "swigluoai", "gpt-oss-120b", 128, 2880, 2880, 4),
    ("mxfp4", "swigluoai", "gpt-oss-20b", 32, 2880, 2880, 4),
    # Last, since the driver may compile Marlin's MoE for minutes.
    ("int4_g128", "silu", "Qwen3-235B tp4", 128, 1536 // 4, 4096, 8),
    ("int4_g32", "silu", "Qwen3-Next", 512, 512, 2048, 10),
    ("nvfp4", "silu", "Qwen3-30B-A3B", 128, 768, 2048, 8),
    ("nvfp4", "silu", "DeepSeek-R1 tp8", 256, 2048 // 8, 7168, 8),
)
_TOKENS = (1, 16, 128, 1024, 4096)
_MOE_LAYERS = {  # experts, n, k, top-k
    "Qwen3-235B tp4": (128, 1536 // 4, 4096, 8),
    "Qwen3-30B-A3B": (128, 768, 2048, 8),
    "Mixtral-8x7B tp2": (8, 14336 // 2, 4096, 2),
    "DeepSeek-V2-Lite": (64, 1408, 2048, 6),
    "Qwen3-Next tp4": (512, 512 // 4, 2048, 10),
}
# Heads, KV heads, head size.
_QWEN3, _QWEN25, _R1, _STABLELM = (32, 8, 128), (14, 2, 64), (12, 2, 128), (32, 32, 80)
_LLAMA_70B_TP4, _GEMMA3, _GPT_OSS_TP2 = (16, 2, 128), (8, 4, 256), (32, 4, 64)


class Case(NamedTuple):
    group: str
    name: str
    size: str  # tells apart the cases of one name
    kernel: str
    shape: Shape
    batch: Sequence[Sequences] = ()  # attention's lengths; without them, those that tuning uses

    @property
    def is_quantized(self) -> bool:
        return self.family not in (self.kernel, "mla")

    @property
    def family(self) -> str:
        """Cases of one family have the same peers: `moe`, `mla` or `int4-linear`, say."""
        if self.kernel == "attention":
            return "mla" if is_latent(self.shape) else self.kernel
        storage = self.shape["quant"].partition("_")[0]
        return self.kernel if storage == "none" else f"{storage}-{self.kernel}"

    def in_phase(self, phase: str) -> "Case":
        return self._replace(group=f"{self.family}-{phase}")

    def key(self, target: Target) -> Key:
        return Key.of(registry.find(self.kernel), self.shape, target)

    def __str__(self) -> str:
        return f"{self.name}, {self.size}"


def full_suite() -> list[Case]:
    return [
        *shipped_suite(), *_middle_cases(), *_mixed_cases(), *_mla_cases(), *_quantized_cases(),
    ]  # fmt: skip


def shipped_suite() -> list[Case]:
    """The cases whose winners ship for Hopper."""
    return [*_linear_cases(), *_attention_cases(), *_moe_cases()]


def short_suite() -> list[Case]:
    """A decode and a prefill of each kernel, which any card has the memory for."""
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
        linear_case("tiny", 70, 32, 64, "fp16").in_phase("middle"),
        attention_case("tiny", (2, 1, 16), (1, 20, 40), (2, 1, 9), dtype="fp16").in_phase("mixed"),
        _mla_case("tiny", 2, (1, 1, 70), (1, 1, 9), dtype="fp16"),
        *_tiny_quantized_cases(),
    ]


def _tiny_quantized_cases() -> Iterator[Case]:
    for m in (2, 130):
        for quant in ("fp8_block", "int4_g64", "nvfp4"):
            yield linear_case(f"tiny, {quant}", m, 128, 256, "fp16", quant=quant)
        for quant in ("fp8_block", "int4_g64", "nvfp4"):
            yield moe_case(f"tiny, {quant}", m, 2, 128, 128, 2, "fp16", quant=quant)
        yield moe_case("tiny, mxfp4", m, 2, 128, 128, 2, quant="mxfp4", activation="swigluoai")


def own_case(kernel: str, shape: Shape) -> Case:
    if kernel not in KERNELS:
        raise BadInput(f"only {', '.join(KERNELS)} have peers to compare with, not {kernel}")
    if empty := next(
        (n for n in ("m", "n", "k", "seqs", "q_len", "kv_len") if shape.get(n) == 0), ""
    ):
        raise BadInput(f"with {empty}=0 there is nothing to time")
    return Case(kernel, kernel, shape_text(shape), kernel, shape)


def select(cases: Sequence[Case], only: Sequence[str]) -> list[Case]:
    """Those whose group `only` names, whole or by its first words.

    By default not the quantized ones, whose peers may compile for minutes.
    """
    if not only:
        return [case for case in cases if not case.is_quantized]
    wanted = {name.strip().lower().replace("_", "-") for name in only}
    if unknown := sorted(wanted.difference(*map(_names, cases))):
        groups = ", ".join(sorted({case.group for case in cases}))
        raise BadInput(
            f"--only takes {ALL}, a group or its first words, not {quoted(unknown[0])}; "
            f"the groups are {groups}"
        )
    return [case for case in cases if wanted & _names(case)]


def _names(case: Case) -> set[str]:
    return {ALL, *accumulate(case.group.split("-"), "{}-{}".format)}


def _linear_cases() -> Iterator[Case]:
    for name, sizes in _LINEAR_LAYERS.items():
        yield from (linear_case(name, m, *sizes) for m in _LINEAR_ROWS)


def _moe_cases() -> Iterator[Case]:
    for name, sizes in _MOE_LAYERS.items():
        yield from (moe_case(name, m, *sizes) for m in _TOKENS)


def _middle_cases() -> Iterator[Case]:
    for name, sizes in _MIDDLE_LAYERS.items():
        yield from (linear_case(name, m, *sizes).in_phase("middle") for m in _MIDDLE_ROWS)


def _quantized_cases() -> Iterator[Case]:
    for quant, name, n, k in _QUANTIZED_LINEAR_LAYERS:
        yield from (linear_case(f"{name}, {quant}", m, n, k, quant=quant) for m in _TOKENS)
    for quant, activation, name, experts, n, k, top_k in _QUANTIZED_MOE_LAYERS:
        for m in _TOKENS:
            sizes = m, experts, n, k, top_k
            yield moe_case(f"{name}, {quant}", *sizes, quant=quant, activation=activation)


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


def _mixed_cases() -> Iterator[Case]:
    for name, heads, *batch in (
        ("Qwen3-8B cached prefix", _QWEN3, (1, 48, 12000), (47, 1, 1800)),
        ("Qwen3-8B chunk", _QWEN3, (1, 700, 5000), (24, 1, 2500)),
        ("Llama-3.3-70B tp4 tool results", _LLAMA_70B_TP4, (2, 150, 30000), (12, 1, 14000)),
        ("Llama-3.3-70B tp4 drafts", _LLAMA_70B_TP4, (1, 256, 2000), (40, 3, 3000)),
        ("gpt-oss tp2 new prompts", _GPT_OSS_TP2, (4, 90, 90), (80, 1, 1000)),
        ("Gemma-3-4B", _GEMMA3, (1, 400, 7000), (31, 1, 3000)),
    ):
        yield attention_case(name, heads, *batch).in_phase("mixed")


def _mla_cases() -> Iterator[Case]:
    yield _mla_case("DeepSeek-V2-Lite", 16, (2, 1, 24000))
    yield _mla_case("DeepSeek-V2-Lite", 16, (96, 1, 2000))
    yield _mla_case("DeepSeek-V3 tp4 ragged", 32, (1, 1, 40000), (23, 1, 2500))
    yield _mla_case("DeepSeek-V3 tp4 drafts", 32, (24, 2, 5000))
    yield _mla_case("Kimi-K2", 64, (16, 1, 8000))
    yield _mla_case("DeepSeek-V3", 128, (48, 1, 3000))


def _mla_case(name: str, heads: int, *batch: Sequences, **others: Any) -> Case:
    """With the page size that FlashMLA needs."""
    return attention_case(name, (heads, 1, 576), *batch, page=64, **others)


def linear_case(name: str, m: int, n: int, k: int, dtype: str = "bf16", **others: Any) -> Case:
    return _by_tokens("linear", f"{name} ({n} × {k})", m=m, n=n, k=k, dtype=dtype, **others)


def moe_case(
    name: str, m: int, experts: int, n: int, k: int, top_k: int, dtype: str = "bf16", **others: Any
) -> Case:
    label = f"{name} ({experts}, {n}, {k}, {top_k})"
    sizes = {"m": m, "experts": experts, "n": n, "k": k, "top_k": top_k}
    return _by_tokens("moe", label, **sizes, dtype=dtype, **others)


def _by_tokens(kernel: str, name: str, **fields: Any) -> Case:
    phase = "decode" if fields["m"] <= _MAX_DECODE_TOKENS else "prefill"
    shape = registry.find(kernel).shape(fields)
    return Case(kernel, name, str(fields["m"]), kernel, shape).in_phase(phase)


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
    return Case("attention", label, size, "attention", shape, batch).in_phase(phase)
