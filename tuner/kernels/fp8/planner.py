"""The launch that quantizes activations."""

from typing import NamedTuple

from tuner.core.fields import cdiv
from tuner.core.target import Target
from tuner.kernels.fp8 import device
from tuner.kernels.fp8.scheme import BLOCK, LARGEST, native_dtype
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import Launch, Operand, Pointer

_BLOCKS_PER_PROGRAM = 16
_ROW_STEP = 4096


class Quantized(NamedTuple):
    launch: Launch
    values: Operand  # [m, k], dense: the scratch buffer NAME
    scales: Operand  # [m, blocks in a row]: the scratch buffer NAME_scale


def quantize(
    source: Pointer,
    x: Operand,
    name: str,
    quant: str,
    target: Target,
    *,
    fixed_scale: Pointer | None = None,
    block_major: bool = False,
) -> Quantized:
    """Quantize the matrix `x` at `source` into scratch buffers, which the caller declares.

    `block_major` puts the scales of neighbouring rows side by side, for readers of dense rows.
    """
    (m, k), dtype = x.shape, native_dtype(target)
    blocks = cdiv(k, BLOCK) if quant == "fp8_block" else 1
    scales = Operand("fp32", (m, blocks), (1, m) if block_major else (blocks, 1))
    arguments = {
        "x": source,
        "quantized": Pointer(name),
        "scales": Pointer(f"{name}_scale"),
        "k": k,
        "x_row_stride": x.strides[0],
        "x_k_stride": x.strides[1],
        "scale_row_stride": scales.strides[0],
        "LARGEST": LARGEST[dtype],
        "DEPENDENT": target.has_dependent_launch,
    }
    if quant == "fp8_block":
        kernel, programs = device.quantize_blocks, cdiv(m * blocks, _BLOCKS_PER_PROGRAM)
        arguments |= {"m": m, "scale_block_stride": scales.strides[1]}
        arguments |= {"BLOCKS": _BLOCKS_PER_PROGRAM}
    else:
        kernel, programs = device.quantize_rows, m
        arguments |= {"fixed_scale": fixed_scale, "WIDTH": _ROW_STEP}
    launch = Launch(kernel, (programs,), arguments, launch_options(target))
    return Quantized(launch, Operand.dense(dtype, m, k), scales)
