"""The arguments of `linear`, the checks that they fit together, and the shape that they make."""

import math
from typing import Any, NamedTuple

from tuner.core.dtypes import FP8, nbytes
from tuner.core.errors import BadInput
from tuner.core.fields import Shape
from tuner.kernels.quant.arguments import Scales, packing_of, read_scales, weight_shape
from tuner.kernels.quant.base import QuantScheme
from tuner.kernels.quant.scheme import BLOCK, UNQUANTIZED, weight_bytes
from tuner.kernels.runtime.plan import Call, Descriptor, Operand, Output, Pointer, Unfit


class Tensors(NamedTuple):
    x: Any
    w: Any
    bias: Any = None
    out: Any = None
    x_scale: Any = None
    w_scale: Any = None


class Options(NamedTuple):
    out_dtype: str | None = None
    w_packing: str | None = None


def fields_of(call: Call) -> dict[str, Any]:
    x, w, bias = call.operands["x"], call.operands["w"], call.operands.get("bias")
    sizes, packing = weight_shape(call, "w"), packing_of(call, "w")
    if not x.shape or len(sizes) != 2 or x.shape[-1] != sizes[1]:
        raise BadInput(f"x must be [..., k] and w [n, k], not {list(x.shape)} and {list(sizes)}")
    dtype = result_dtype(call)
    if bias and (bias.dtype, bias.shape) != (dtype, sizes[:1]):
        raise BadInput(f"bias must be {dtype} [{sizes[0]}], not {bias.dtype} {list(bias.shape)}")
    if packing:
        scheme: QuantScheme = packing.scheme
        scheme.check_shape(x.dtype)
        if "w_scale" in call.operands or "x_scale" in call.operands:
            raise BadInput("packed weights hold their scales, and take no w_scale or x_scale")
    elif w.dtype != x.dtype and (w.dtype not in FP8 or x.dtype in FP8):
        raise BadInput(f"x has dtype {x.dtype}, but w has {w.dtype}")
    elif w.dtype in FP8:
        scheme = weight_scales(call).scheme
        given_activation_scales(call)
    elif "w_scale" in call.operands or "x_scale" in call.operands:
        raise BadInput(f"scales go with fp8 weights, but w has dtype {w.dtype}")
    else:
        scheme = UNQUANTIZED
    (m, k), n = as_matrix(x).shape, sizes[0]
    return {"m": m, "n": n, "k": k, "dtype": dtype, "quant": scheme.name}


def outputs(call: Call) -> dict[str, Output]:
    x, n = call.operands["x"], weight_shape(call, "w")[0]
    return {"out": Output(result_dtype(call), (*x.shape[:-1], n))}


def takes_layout(name: str, operand: Operand) -> bool:
    """One stride must lead from row to row."""
    return len(operand.shape) <= 2 or operand.is_contiguous


def result_dtype(call: Call) -> str:
    x, asked = call.operands["x"], call.options["out_dtype"]
    if x.dtype not in FP8:
        if asked not in (None, x.dtype):
            raise BadInput(f"out_dtype is for an fp8 x; this result is {x.dtype}, not {asked}")
        return x.dtype
    dtype = str(asked or (call.operands["out"].dtype if "out" in call.operands else "bf16"))
    if dtype in FP8:
        raise BadInput("the result must be bf16, fp16 or fp32, not fp8")
    return dtype


def weight_scales(call: Call) -> Scales:
    return read_scales("w_scale", call.operands["w"], call.operands.get("w_scale"), BLOCK)


def given_activation_scales(call: Call) -> Scales | None:
    """The scales of an x that is fp8 already. None if `linear` is to quantize it."""
    x, scale = as_matrix(call.operands["x"]), call.operands.get("x_scale")
    blocked = weight_scales(call).scheme.block
    if x.dtype not in FP8:
        if scale and (blocked or scale.dtype != "fp32" or scale.span != 1):
            raise BadInput("to quantize x, x_scale must be one fp32 number, and w not in blocks")
        return None
    scales = read_scales("x_scale", x, scale, rows_per_block=1)
    if scales.scheme.block and not blocked and x.shape[1] > BLOCK:
        raise BadInput("x_scale is in blocks, so w_scale must be too")
    return scales


def packed_arguments(call: Call) -> dict[str, Any]:
    """Those that Hopper's two kernels for 4-bit weights share."""
    x, bias = as_matrix(call.operands["x"]), call.operands.get("bias")
    n, k = weight_shape(call, "w")
    return {
        "x": Pointer("x"),
        "bias": Pointer("bias") if bias else None,
        "out": Pointer("out"),
        "m": x.shape[0],
        "n": n,
        "k": k,
        "x_stride": x.strides[0],
        "bias_stride": bias.strides[0] if bias else 0,
    }


def as_matrix(operand: Operand) -> Operand:
    """Fold the leading dimensions, which `takes_layout` keeps foldable, into rows."""
    if len(operand.shape) == 2 and operand.shape[0] > 1:
        return operand
    *leading, width = operand.shape
    steps = [step for size, step in zip(leading, operand.strides, strict=False) if size > 1]
    strides = (steps[-1] if steps else width, operand.strides[-1])
    return operand._replace(shape=(math.prod(leading), width), strides=strides)


def descriptor_problem(shape: Shape, stores: bool) -> str | None:
    """Why TMA could not load a dense x and w of this shape, or store the result if it `stores`."""
    rows = [weight_bytes(shape, shape["k"])] + [nbytes(shape["dtype"], shape["n"])] * stores
    if any(not size or size % 16 for size in rows):
        return "tensor descriptors need rows that are multiples of 16 bytes"
    return None


def descriptor_of(name: str, matrix: Operand, *block: int) -> Descriptor:
    if not matrix.tileable:
        raise Unfit(f"tensor descriptors need the rows of {name} dense and aligned to 16 bytes")
    return Descriptor(Pointer(name), matrix.shape, matrix.strides, block)
