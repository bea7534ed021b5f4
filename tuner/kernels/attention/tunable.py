"""`attention` as a Tunable. Imports neither torch nor Triton until a worker needs them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner.core.errors import BadInput
from tuner.core.fields import DTYPE_BYTES, Flag, OneOf, Shape, Size, dtype_field
from tuner.core.space import TRITON, Config
from tuner.core.target import Target
from tuner.core.tunable import Cost
from tuner.kernels.attention import arguments, batches, candidates, examples, space
from tuner.kernels.attention.config import Tiles
from tuner.kernels.attention.request import Options, Tensors
from tuner.kernels.runtime.plan import Call, Operand, Plan
from tuner.kernels.runtime.planned import PlannedTunable


class Attention(PlannedTunable):
    name = "attention"
    fields = (
        batches.SEQS,
        batches.Q_LEN,
        batches.KV_LEN,
        Size("heads", least=1, most=4096),
        Size("kv_heads", least=1, most=4096),
        Size("head_dim", least=1, most=576),
        dtype_field(words=tuple(DTYPE_BYTES)),
        batches.Q_TOKENS,
        Size("v_dim", least=1, most=512, derived=True),
        dtype_field("kv_dtype", tuple(DTYPE_BYTES), derived=True),
        Size("page", default=16),
        Flag("causal", default=True),
        Size("window", least=-1, default=0),
        OneOf("batch", words=("decode", "prefill", "mixed"), derived=True),
    )
    tensors = Tensors._fields
    options = Options._fields
    other_backends = candidates.BACKENDS

    default = staticmethod(space.default)
    fallbacks = staticmethod(space.fallbacks)
    space = staticmethod(space.space)

    def sources(self) -> Sequence[Path]:
        here = Path(__file__).parent
        shared = here.parent / "runtime" / "device.py"
        return [*sorted(here.glob("device/*.py")), here / "planner.py", here / "config.py", shared]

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
        candidates.check_call(config.backend, call, self._shape_of(call), target)

    def cost(self, shape: Shape) -> Cost:
        return batches.cost(shape)

    def fields_of(self, call: Call) -> Mapping[str, Any]:
        return arguments.fields_of(call)

    def outputs(self, call: Call) -> Mapping[str, Operand]:
        (tokens, heads, _), v_dim = call.operands["q"].shape, call.operands["v"].shape[-1]
        outputs = {"out": Operand.dense(arguments.result_dtype(call), tokens, heads, v_dim)}
        if call.options["with_lse"]:
            outputs["lse"] = Operand.dense("fp32", heads, tokens)
        return outputs

    def example(self, shape: Shape, target: Target) -> Call:
        return examples.describe(shape, target)

    def likely_calls(self, shape: Shape, target: Target) -> Sequence[Any]:
        """The cache's strides, and roughly the number of sequences, are compiled in."""
        if not candidates.is_installed(candidates.VLLM_FLASH):
            return ()
        ends = (self.example(end, target) for end in (shape, self.low_end(shape)))
        return [call.to_json() for end in ends for call in examples.as_vllm_lays_out(end)]

    def plan(self, call: Call, config: Config, target: Target) -> Plan:
        from tuner.kernels.attention.planner import plan

        return plan(call, self._shape_of(call), Tiles.read(config), target)

    def inputs(self, shape: Shape, device: str) -> Any:
        return examples.inputs(shape, device)

    def run(self, inputs: Any, config: Config) -> Any:
        from tuner.kernels.attention.api import flash_attn_varlen_func

        return flash_attn_varlen_func(**inputs, config=config)

    def reference(self, inputs: Any) -> Any:
        from tuner.kernels.attention.reference import reference

        tensors = Tensors(**{name: inputs[name] for name in self.tensors if name in inputs})
        longest = inputs["max_seqlen_q"], inputs["max_seqlen_k"]
        return reference(
            tensors, Options(*longest, None, inputs["causal"], *inputs["window_size"])
        )[0]

    def _shape_of(self, call: Call) -> Shape:
        return self.shape(self.fields_of(call))


TUNABLE = Attention()
