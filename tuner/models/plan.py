"""The shapes that serving a model launches, in the order in which tuning them pays."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tuner.core import registry
from tuner.core.dtypes import SHAPE_DTYPES
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape, Size, cdiv, dtype_field
from tuner.core.tunable import Tunable
from tuner.models.families import Family, family_of, model_type
from tuner.models.feed_forward import add_feed_forward
from tuner.models.mixers import add_mixers
from tuner.models.parts import Part, Parts
from tuner.models.quantization import Quantization, read_quantization
from tuner.models.section import Section
from tuner.models.serving import BLOCK_SIZE, MAX_NUM_BATCHED_TOKENS, MAX_NUM_SEQS, Serving
from tuner.models.source import load_config
from tuner.models.vision import add_vision

_VOCABULARY_PADDING = 64
_UNSTATED_CONTEXT = 2048
_FLOPS_PER_BYTE = 200  # about where a data-centre GPU stops waiting for memory
_BUSY_STEP = 256  # tokens; larger steps hold prompts, and are rarer in proportion
_STEPS_PER_IMAGE = 16


class Launch(NamedTuple):
    tunable: Tunable
    shape: Shape  # a bucket
    layers: tuple[str, ...]  # those that launch it, such as "qkv_proj"
    weight: float  # its estimated share of serving time, in no unit

    @property
    def label(self) -> str:
        """Its layers, and for attention the kind of batch."""
        names, batch = ", ".join(self.layers), self.shape.get("batch", "")
        return names if batch in names else f"{names} ({batch})"


@dataclass(frozen=True)
class ModelPlan:
    launches: list[Launch]  # distinct, and the most costly first
    uncovered: list[str]  # sentences

    @property
    def shapes(self) -> list[tuple[Tunable, Shape]]:
        return [(launch.tunable, launch.shape) for launch in self.launches]


def plan_model(
    model: str,
    *,
    tp: int = 1,
    max_model_len: int | None = None,
    expert_parallel: bool = False,
    max_num_seqs: int = MAX_NUM_SEQS,
    max_num_batched_tokens: int = MAX_NUM_BATCHED_TOKENS,
    block_size: int = BLOCK_SIZE,
    dtype: str = "auto",
    kv_cache_dtype: str = "auto",
    quantization: str | None = None,
    every_batch: bool = False,
    engine: str | None = None,
) -> ModelPlan:
    """`model` is a config.json, a folder or a Hugging Face name. Most options are vLLM's.

    With an `engine`, the plan is for those of its own kernels that take a config.
    """
    sizes = {
        "tp": tp,
        "max_num_seqs": max_num_seqs,
        "max_num_batched_tokens": max_num_batched_tokens,
        "block_size": block_size,
    }
    sizes = {name: Size(name, least=1).parse(size) for name, size in sizes.items()}
    context = 0 if max_model_len is None else Size("max_model_len", least=1).parse(max_model_len)
    if quantization not in (None, "fp8"):
        raise BadInput(f"quantization must be fp8, not {quoted(quantization)}")
    config = Section(load_config(model))
    try:
        text = _text_of(config)
        dtype = _dtype(dtype, config, text)
        serving = Serving(
            **sizes,
            expert_parallel=expert_parallel,
            max_model_len=context or text.size("max_position_embeddings", _UNSTATED_CONTEXT),
            every_batch=every_batch,
            dtype=dtype,
            kv_dtype=_kv_dtype(kv_cache_dtype, dtype),
        )
        stored = config.section("quantization_config") or text.section("quantization_config")
        on_load = quantization and not stored
        parts = Parts(serving, Quantization("fp8_tensor") if on_load else read_quantization(stored))
        _add_model(parts, config, text)
    except BadInput as error:
        raise BadInput(f"{model}: {error}") from None
    launches = _rank(_on_vllms_kernels(parts) if engine else parts.found, parts.uncovered)
    return ModelPlan(launches, list(dict.fromkeys(parts.uncovered)))


def _text_of(config: Section) -> Section:
    config = config.section("thinker_config") or config
    return config.section("text_config") or config


def _dtype(asked: str, config: Section, text: Section) -> str:
    field = dtype_field()
    if asked.lower() != "auto":
        return field.parse(asked)
    stored = field.parse(config.word("dtype") or text.word("dtype", "fp32"))
    # vLLM serves a float32 checkpoint in 16 bits.
    narrow = "fp16" if (family_of(text) or Family()).encoder else "bf16"
    return narrow if stored == "fp32" else stored


def _kv_dtype(asked: str, dtype: str) -> str:
    if asked.lower() == "auto":
        return dtype
    kv_dtype = dtype_field("kv_cache_dtype", SHAPE_DTYPES).parse(asked)
    if kv_dtype not in (dtype, "fp8"):
        raise BadInput(f"kv_cache_dtype must be auto, {dtype} or fp8, not {kv_dtype}")
    return kv_dtype


def _add_model(parts: Parts, config: Section, text: Section) -> None:
    if (family := family_of(text)) is None:
        family = Family()
        parts.uncovered.append(
            f"The model type {quoted(model_type(text))} is unknown, so it is planned like Llama."
        )
    hidden = text.size("hidden_size")
    add_mixers(parts, text, family)
    add_feed_forward(parts, text, family)
    if not family.encoder:
        vocabulary = text.size("vocab_size", config.size("vocab_size", 0) or None)
        padded = cdiv(vocabulary, _VOCABULARY_PADDING) * _VOCABULARY_PADDING
        rows = parts.shard(padded, "the padded vocabulary")
        parts.plain_linear("lm_head", rows, hidden, 1, parts.serving.sequence_counts())
    if vision := config.section("vision_config"):
        add_vision(parts, vision)
    if config.get("audio_config") or config.get("thinker_config"):
        parts.uncovered.append("The audio encoder is left out.")
    if config.flag("is_encoder_decoder"):
        parts.uncovered.append("Cross-attention and the encoder are left out.")
    if layers := dict.fromkeys(parts.left_quantized):
        parts.uncovered.append(
            f"tuner has no kernel for {parts.quantization.scheme}, "
            f"so these are left out: {', '.join(layers)}."
        )


def _on_vllms_kernels(parts: Parts) -> list[Part]:
    def takes_configs(part: Part) -> bool:
        is_block_gemm = part.kernel == "linear" and part.fields.get("quant") == "fp8_block"
        return is_block_gemm or part.kernel == "moe"

    found = [p._replace(kernel=f"vllm-{p.kernel}") for p in parts.found if takes_configs(p)]
    if not found:
        raise BadInput(
            "vLLM's own kernels take configs only for MoE and block-fp8 layers, and this model has "
            "none; without --for, tuner's kernels are tuned for `tuner run --kernels`"
        )
    return found


def _rank(found: Iterable[Part], uncovered: list[str]) -> list[Launch]:
    launches: dict[tuple[object, ...], Launch] = {}
    refused: dict[str, str] = {}
    for part in found:
        tunable = registry.find(part.kernel)
        try:
            bucket = tunable.bucket(tunable.shape(part.fields))
        except BadInput as error:
            refused.setdefault(part.layer, f"{part.layer} is left out: {error}.")
            continue
        identity = (part.kernel, *bucket.values())
        launch = launches.setdefault(identity, Launch(tunable, bucket, (), 0))
        if part.layer not in launch.layers:
            weight = launch.weight + _weight(part, tunable, bucket)
            launches[identity] = Launch(tunable, bucket, (*launch.layers, part.layer), weight)
    uncovered += refused.values()
    return sorted(launches.values(), key=lambda launch: -launch.weight)


def _weight(part: Part, tunable: Tunable, bucket: Shape) -> float:
    """The least time of a call, times how often a server makes it."""
    cost, steps = tunable.cost(bucket), min(_BUSY_STEP / part.tokens, 1)
    if part.layer.startswith("vision "):
        steps /= _STEPS_PER_IMAGE
    return max(cost.bytes, cost.flops / _FLOPS_PER_BYTE) * part.repeats * steps
