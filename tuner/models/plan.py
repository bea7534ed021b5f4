"""The shapes that serving a model launches, in the order in which tuning them pays."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tuner.core import registry
from tuner.core.dtypes import SHAPE_DTYPES
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape, Size, dtype_field
from tuner.core.target import Target
from tuner.core.tunable import Tunable
from tuner.kernels.quant.scheme import FP8_BLOCK, INT4_SCHEMES, MXFP4, NVFP4, SCHEMES
from tuner.models.architecture import read_architecture
from tuner.models.calls import UNLESS_FORCED, ZERO_POINTS, Call, Calls, ends_if_forced
from tuner.models.config import Section
from tuner.models.quantization import read_quantization
from tuner.models.serving import (
    BLOCK_SIZE,
    MAX_NUM_BATCHED_TOKENS,
    MAX_NUM_SEQS,
    STEPS_PER_IMAGE,
    Batch,
    Serving,
)
from tuner.models.source import load_config
from tuner.models.walk import add_model

_UNSTATED_CONTEXT = 2048
_MAX_DRAFT_TOKENS = 256
_MIN_BF16_CAPABILITY = 80


class Launch(NamedTuple):
    tunable: Tunable
    shape: Shape  # a bucket
    layers: tuple[str, ...]  # those that launch it, such as "qkv_proj"
    weight: float  # its estimated share of serving time, in no unit
    problem: str | None = None  # why the server does not send it to tuner

    @property
    def label(self) -> str:
        """Its layers, and for attention the kind of batch."""
        names, batch = ", ".join(self.layers), self.shape.get("batch", "")
        return names if batch in names else f"{names} ({batch})"

    def on(self, targets: Collection[Target]) -> "Launch":
        """Without its problem, if a server on one of these sends it to tuner unasked."""
        if self.problem == ZERO_POINTS:  # which may cost tuner's kernel its lead on Hopper
            targets = [each for each in targets if each.vendor == "amd"]
        is_optional = ends_if_forced(self.tunable.name, self.problem)
        is_served = is_optional and any(_is_served_unasked(self.shape, each) for each in targets)
        return self._replace(problem=None) if is_served else self


def _is_served_unasked(shape: Shape, target: Target) -> bool:
    """On AMD vLLM would emulate these or run slow Triton kernels, and on Hopper it is slower."""
    scheme = SCHEMES.get(shape.get("quant", ""))
    if scheme is MXFP4:
        return target.arch == "sm_90" and shape.get("activation") == "swigluoai"  # of gpt-oss
    return scheme in (NVFP4, *INT4_SCHEMES) and (target.vendor == "amd" or target.arch == "sm_90")


@dataclass(frozen=True)
class ModelPlan:
    launches: list[Launch]  # distinct; the most costly first, and those with a problem last
    uncovered: list[str]  # sentences
    serving: Serving

    @property
    def shapes(self) -> list[tuple[Tunable, Shape]]:
        return [(launch.tunable, launch.shape) for launch in self.launches]

    def on(self, targets: Collection[Target]) -> "ModelPlan":
        """The same shapes, as servers on `targets` would send them."""
        launches = [launch.on(targets) for launch in self.launches]
        launches.sort(key=lambda launch: (bool(launch.problem), -launch.weight))
        return replace(self, launches=launches)

    def attention_steps(self) -> list[tuple[Tunable, Shape]]:
        """Every kind of batch for each attention that reads the cache. These are not buckets."""
        varying = {*Batch._fields, "batch"}
        layers = dict.fromkeys(
            (tunable, tuple(field for field in shape.items() if field[0] not in varying))
            for tunable, shape in self.shapes
            if shape.get("page")
        )
        return [
            (tunable, tunable.shape(dict(fields) | batch._asdict()))
            for tunable, fields in layers
            for batch in self.serving.every_kind_of_batch()
            if batch.q_len <= batch.q_tokens
        ]

    @property
    def unserved(self) -> Counter[str]:
        """How many shapes the server does not send to tuner, by reason."""
        return Counter(launch.problem for launch in self.launches if launch.problem)

    def warnings(self, target: Target) -> list[str]:
        """A sentence for each of the plan's dtypes that the target cannot run as planned."""
        shapes, arch, found = [launch.shape for launch in self.launches], target.arch, []
        schemes = {SCHEMES[shape["quant"]] for shape in shapes if "quant" in shape}
        is_before_ampere = target.vendor == "nvidia" and target.capability < _MIN_BF16_CAPABILITY
        if is_before_ampere and any(shape["dtype"] == "bf16" for shape in shapes):
            found.append(f"{arch} has no bf16, so vLLM serves in fp16 there: give --dtype fp16.")
        if target.chip.fp8 == "none" and any(scheme.quantizes_activations for scheme in schemes):
            found.append(
                f"{arch} cannot multiply fp8, so tuner's kernels widen the checkpoint's weights. "
                "A server there may dequantize them, or refuse to start."
            )
        if target.chip.fp8 == "none" and any(shape.get("kv_dtype") == "fp8" for shape in shapes):
            found.append(f"{arch} has no fp8 for the KV cache: set --kv-cache-dtype to 16 bits.")
        is_for_vllm = any(launch.tunable.name == "vllm-moe" for launch in self.launches)
        if is_for_vllm and target.vendor == "nvidia" and not schemes.isdisjoint(INT4_SCHEMES):
            found.append(
                f"On {arch} vLLM runs int4 experts on its Triton kernel only where Marlin cannot."
            )
        return found


def plan_model(
    model: str,
    *,
    tp: int = 1,
    max_model_len: int | None = None,
    expert_parallel: bool = False,
    max_num_seqs: int = MAX_NUM_SEQS,
    max_num_batched_tokens: int = MAX_NUM_BATCHED_TOKENS,
    block_size: int = BLOCK_SIZE,
    draft_tokens: int = 0,
    dtype: str = "auto",
    kv_cache_dtype: str = "auto",
    quantization: str | None = None,
    every_batch: bool = False,
    engine: str | None = None,
    forced: Collection[str] = (),
    targets: Collection[Target] = (),
) -> ModelPlan:
    """`model` is a config.json, a folder or a Hugging Face name. Most options are vLLM's.

    `draft_tokens` is its `num_speculative_tokens`.
    With an `engine`, the plan is for those of its own kernels that take a config.
    `forced` are the parts that TUNER_VLLM names. They and `targets` decide only what is served.
    """
    sizes = {
        "tp": tp,
        "max_num_seqs": max_num_seqs,
        "max_num_batched_tokens": max_num_batched_tokens,
        "block_size": block_size,
    }
    sizes = {name: Size(name, least=1).parse(size) for name, size in sizes.items()}
    sizes["draft_tokens"] = Size("draft_tokens", most=_MAX_DRAFT_TOKENS).parse(draft_tokens)
    context = 0 if max_model_len is None else Size("max_model_len", least=1).parse(max_model_len)
    if quantization not in (None, "fp8"):
        raise BadInput(f"quantization must be fp8, not {quoted(quantization)}")
    config = Section(load_config(model))
    try:
        quantized = read_quantization(config, quantize_on_load=bool(quantization))
        architecture = read_architecture(config)
        text, dtype = architecture.text, _dtype(dtype, config, architecture.is_encoder)
        serving = Serving(
            **sizes,
            expert_parallel=expert_parallel,
            max_model_len=context or _context(text),
            every_batch=every_batch,
            dtype=dtype,
            kv_dtype=_kv_dtype(kv_cache_dtype, dtype, quantized.has_fp8_cache),
        )
        calls = Calls(architecture, serving, quantized)
        add_model(calls)
    except BadInput as error:
        raise BadInput(f"{model}: {error}") from None
    uncovered = architecture.uncovered + calls.uncovered()
    planned = _on_vllms_kernels(calls) if engine else _on_ours(calls, forced)
    launches = _launches(planned, serving, uncovered)
    return ModelPlan(launches, list(dict.fromkeys(uncovered)), serving).on(targets)


def _context(text: Section) -> int:
    is_unlimited = text.get("max_position_embeddings") == -1  # as XLNet writes it
    return (0 if is_unlimited else text.size("max_position_embeddings", 0)) or _UNSTATED_CONTEXT


def _dtype(asked: str, config: Section, is_encoder: bool) -> str:
    field = dtype_field()
    if asked.lower() != "auto":
        return field.parse(asked)
    stored = field.parse(config.word("dtype") or config.text_model().word("dtype", "fp32"))
    # vLLM serves a float32 checkpoint in 16 bits.
    narrow = "fp16" if is_encoder else "bf16"
    return narrow if stored == "fp32" else stored


def _kv_dtype(asked: str, dtype: str, has_fp8_cache: bool) -> str:
    if asked.lower() == "auto":
        return "fp8" if has_fp8_cache else dtype
    kv_dtype = dtype_field("kv_cache_dtype", SHAPE_DTYPES).parse(asked)
    if kv_dtype not in (dtype, "fp8"):
        raise BadInput(f"kv_cache_dtype must be auto, {dtype} or fp8, not {kv_dtype}")
    return kv_dtype


def _on_ours(calls: Iterable[Call], forced: Collection[str]) -> list[Call]:
    return [
        call._replace(problem=None)
        if ends_if_forced(call.kernel, call.problem) and call.kernel in forced
        else call
        for call in calls
    ]


def _on_vllms_kernels(calls: Iterable[Call]) -> list[Call]:
    found = []
    for call in calls:
        if call.kernel == "moe":
            found.append(call._replace(kernel="vllm-moe", problem=None))
        elif call.kernel == "linear" and SCHEMES[call.fields["quant"]] is FP8_BLOCK:
            problem = None if call.problem == UNLESS_FORCED["linear"] else call.problem
            found.append(call._replace(kernel="vllm-linear", problem=problem))
    if not found:
        raise BadInput(
            "vLLM's own kernels take configs only for MoE and block-fp8 layers, and this model has "
            "none; without --for, tuner's kernels are tuned for `tuner run --kernels`"
        )
    return found


def _launches(calls: Iterable[Call], serving: Serving, uncovered: list[str]) -> list[Launch]:
    launches: dict[tuple[object, ...], Launch] = {}
    refused: dict[str, str] = {}
    for call in calls:
        tunable = registry.find(call.kernel)
        try:
            bucket = tunable.bucket(tunable.shape(call.fields))
        except BadInput as error:
            refused.setdefault(call.layer, f"{call.layer} is left out: {error}.")
            continue
        identity = (call.kernel, *bucket.values())
        launch = launches.setdefault(identity, Launch(tunable, bucket, (), 0, call.problem))
        if call.layer not in launch.layers:
            launches[identity] = launch._replace(
                layers=(*launch.layers, call.layer),
                weight=launch.weight + _weight(call, tunable, bucket, serving),
                problem=call.problem and launch.problem,
            )
    uncovered += refused.values()
    return list(launches.values())


def _weight(call: Call, tunable: Tunable, bucket: Shape, serving: Serving) -> float:
    weight = serving.weight(tunable.cost(bucket), call.tokens) * call.repeats
    return weight / STEPS_PER_IMAGE if call.layer.startswith("vision ") else weight
