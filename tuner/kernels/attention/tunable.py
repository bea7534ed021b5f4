"""`attention` as a Tunable. Imports neither torch nor Triton until a worker needs them."""

from collections.abc import Mapping, Sequence
from typing import Any

from tuner.core.dtypes import SHAPE_DTYPES
from tuner.core.errors import BadInput
from tuner.core.fields import Flag, OneOf, Shape, Size, dtype_field, next_power_of_two
from tuner.core.space import TRITON, Config
from tuner.core.target import Target
from tuner.core.tunable import Cost
from tuner.kernels.attention import arguments, batches, candidates, examples, space
from tuner.kernels.attention.config import Tiles
from tuner.kernels.attention.request import Options, Tensors
from tuner.kernels.runtime.family import Family
from tuner.kernels.runtime.plan import Call, Operand, Output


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
    Tensors, Options = Tensors, Options
    output_names, fills_outputs = ("out", "lse"), False
    other_backends = candidates.BACKENDS

    default = staticmethod(space.default)
    fallbacks = staticmethod(space.fallbacks)
    space = staticmethod(space.space)

    def takes_layout(self, name: str, operand: Operand) -> bool:
        vectors = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "s_aux")
        return name not in vectors or operand.is_contiguous

    def canonical_options(self, tensors: Any, options: Any) -> tuple[Any, ...]:  # type: ignore[override]
        k, v = tensors[1:3]
        v_in_k = k.data_ptr() == v.data_ptr() and k.stride() == v.stride()
        return (options[0], min(next_power_of_two(options[1]), 2**30), *options[2:-1], v_in_k)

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

    def bucket(self, shape: Shape) -> Shape:
        return batches.bucket(shape)

    def low_end(self, bucket: Shape) -> Shape:
        return batches.low_end(bucket)

    def check(self, config: Config, shape: Shape, target: Target) -> None:
        if config.backend == TRITON:
            Tiles.read(config).check(shape, target)
        else:
            candidates.check_shape(config.backend, shape, target)

    def check_call(self, call: Call, target: Target) -> None:
        dtype = call.operands["k"].dtype
        if dtype in arguments.FP8 and 0 < target.capability < 89:
            raise BadInput(f"{target.arch} cannot read an fp8 cache; use bf16 or fp16")
        if dtype == "fp8_fnuz" and target.chip.fp8 != "fnuz":
            raise BadInput(f"{target.arch} reads float8_e4m3fn, not float8_e4m3fnuz")

    def check_backend(self, call: Call, config: Config, target: Target) -> None:
        candidates.check_call(config.backend, call, self.shape_of(call), target)

    def cost(self, shape: Shape) -> Cost:
        return batches.cost(shape)

    def fields_of(self, call: Call) -> Mapping[str, Any]:
        return arguments.fields_of(call)

    def outputs(self, call: Call) -> Mapping[str, Output]:
        (tokens, heads, _), v_dim = call.operands["q"].shape, call.operands["v"].shape[-1]
        outputs = {"out": Output(arguments.result_dtype(call), (tokens, heads, v_dim))}
        if call.options["with_lse"]:
            outputs["lse"] = Output("fp32", (heads, tokens))
        return outputs

    def example(self, shape: Shape, target: Target) -> Call:
        return examples.describe(shape, target)

    def likely_calls(self, shape: Shape, target: Target) -> Sequence[Any]:
        """The cache's strides, and roughly the number of sequences, are compiled in."""
        if not candidates.is_installed(candidates.VLLM_FLASH):
            return ()
        ends = (self.example(end, target) for end in (shape, self.low_end(shape)))
        return [call.to_json() for end in ends for call in examples.as_vllm_lays_out(end)]

    def plan(self, call: Call, config: Config, target: Target) -> Any:
        return self._module("kernel").plan(call, self.shape_of(call), Tiles.read(config), target)

    def inputs(self, shape: Shape, device: str) -> Any:
        return examples.inputs(shape, device)

    def run(self, inputs: Any, config: Config) -> Any:
        from tuner.kernels.attention.api import flash_attn_varlen_func

        return flash_attn_varlen_func(**inputs, config=config)

    def reference(self, inputs: Any) -> Any:
        from tuner.kernels.attention.reference import reference

        tensors = Tensors(**{name: inputs[name] for name in Tensors._fields if name in inputs})
        longest = inputs["max_seqlen_q"], inputs["max_seqlen_k"]
        return reference(
            tensors, Options(*longest, None, inputs["causal"], *inputs["window_size"])
        )[0]


TUNABLE = Attention()
