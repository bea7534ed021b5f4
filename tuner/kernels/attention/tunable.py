"""`attention` as a Tunable."""

from collections.abc import Sequence
from typing import Any

from tuner.core.dtypes import FP8, SHAPE_DTYPES
from tuner.core.errors import BadInput
from tuner.core.fields import Flag, OneOf, Shape, Size, dtype_field
from tuner.core.space import TRITON, Config
from tuner.core.target import Target
from tuner.kernels.attention import arguments, backend_rules, batches, examples, space
from tuner.kernels.attention.config import Tiles, can_specialize, is_hopper_mla, is_latent
from tuner.kernels.runtime.family import Family
from tuner.kernels.runtime.plan import Call


class Attention(Family):
    name = "attention"
    fields = (
        batches.SEQS,
        batches.Q_LEN,
        batches.KV_LEN,
        Size("heads", least=1, most=4096),
        Size("kv_heads", least=1, most=4096),
        Size("head_dim", least=1, most=576),
        dtype_field(words=SHAPE_DTYPES),
        batches.Q_TOKENS,
        Size("v_dim", least=1, most=512, derived=True),
        dtype_field("kv_dtype", SHAPE_DTYPES, derived=True),
        Size("page", default=16),
        Flag("causal", default=True),
        Size("window", least=-1, default=0),
        OneOf("batch", words=("decode", "prefill", "mixed"), derived=True),
    )
    Tensors, Options = arguments.Tensors, arguments.Options
    output_names, fills_outputs = ("out", "lse"), False
    other_backends = backend_rules.BACKENDS
    scaling_options = ("softmax_scale",)
    length_operands = ("cu_seqlens_k", "seqused_k")

    canonical_options = staticmethod(arguments.canonical_options)
    fields_of = staticmethod(arguments.fields_of)
    outputs = staticmethod(arguments.outputs)
    takes_layout = staticmethod(arguments.takes_layout)
    bucket = staticmethod(batches.bucket)
    low_end = staticmethod(batches.low_end)
    shapes_to_race = staticmethod(batches.shapes_to_race)
    cost = staticmethod(examples.cost)
    example = staticmethod(examples.example)
    default = staticmethod(space.default)
    fallbacks = staticmethod(space.fallbacks)
    space = staticmethod(space.space)

    def complete(self, shape: dict[str, Any]) -> None:
        if shape["heads"] % shape["kv_heads"]:
            raise BadInput(
                f"heads ({shape['heads']}) must be a multiple of kv_heads ({shape['kv_heads']})"
            )
        shape.setdefault("v_dim", min(shape["head_dim"], 512))
        shape.setdefault("kv_dtype", shape["dtype"])
        if shape["dtype"] == "fp8":  # `dtype` is that of the result
            shape["dtype"] = "bf16"
        if shape["kv_dtype"] not in (shape["dtype"], "fp8"):
            raise BadInput(f"kv_dtype must be {shape['dtype']} or fp8, not {shape['kv_dtype']}")
        shape["window"] = max(shape["window"], 0)
        batches.classify(shape)

    def check(self, config: Config, shape: Shape, target: Target) -> None:
        if config.backend == TRITON:
            Tiles.read(config).check(shape, target)
        else:
            backend_rules.check_shape(config.backend, shape, target)

    def check_call(self, call: Call, target: Target) -> None:
        dtype = call.operands["k"].dtype
        if dtype in FP8 and 0 < target.capability < 89:
            raise BadInput(f"{target.arch} cannot read an fp8 cache; use bf16 or fp16")
        if dtype == "fp8_fnuz" and target.chip.fp8 != "fnuz":
            raise BadInput(f"{target.arch} reads float8_e4m3fn, not float8_e4m3fnuz")
        if "q_v" in call.operands:
            _check_parts(call)

    def check_backend(self, call: Call, config: Config, target: Target) -> None:
        backend_rules.check_call(config.backend, call, self.shape_of(call), target)

    def has_measured_default(self, shape: Shape, target: Target) -> bool:
        """On Hopper, winners gain a few percent on it, and borrowed ones have lost a third."""
        return can_specialize(shape, target) or is_hopper_mla(shape, target)

    def search_cost_model(self, shape: Shape, target: Target) -> Any:
        return self._module("cost").model(shape, target)

    def call_like(self, served: Any, shape: Shape, target: Target) -> Any:
        if not _is_tuned_in_parts(served, shape):
            return super().call_like(served, shape, target)
        whole = super().call_like(examples.joined(Call.from_json(served)).to_json(), shape, target)
        return examples.in_parts(Call.from_json(whole)).to_json()

    def inputs_like(self, served: Any, shape: Shape, device: str, count: int) -> list[Any]:
        if not _is_tuned_in_parts(served, shape):
            return super().inputs_like(served, shape, device, count)
        whole, v_dim = examples.joined(Call.from_json(served)).to_json(), shape["v_dim"]
        return [
            {**each, "q_v": each["q"][..., :v_dim], **{n: each[n][..., v_dim:] for n in "qk"}}
            for each in super().inputs_like(whole, shape, device, count)
        ]

    def likely_calls(self, shape: Shape, target: Target) -> Sequence[Any]:
        """The cache's strides, and roughly the number of sequences, are compiled in."""
        if not backend_rules.is_installed(backend_rules.VLLM_FLASH):
            return ()
        ends = (self.example(end, target) for end in (shape, self.low_end(shape)))
        return [call.to_json() for end in ends for call in examples.vllm_layouts(end)]


def _check_parts(call: Call) -> None:
    k, v = call.operands["k"], call.operands["v"]
    if not examples.takes_q_v(v.shape[-1] + k.shape[-1], v.shape[-1]):
        raise BadInput(
            "q_v's head size must be a power of two from 32, and at least twice q's, "
            f"not {v.shape[-1]} beside {k.shape[-1]}"
        )
    if k.span and not call.options["v_in_k"]:
        raise BadInput(
            f"q_v needs v = cache[..., :{v.shape[-1]}] and k = cache[..., {v.shape[-1]}:] "
            "of one cache, which does not hold out"
        )


def _is_tuned_in_parts(served: Any, shape: Shape) -> bool:
    """Only a latent shape's inputs have their values in their keys."""
    return "q_v" in served["operands"] and is_latent(shape)


TUNABLE = Attention()
