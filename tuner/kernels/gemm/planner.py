"""From a call of `linear` and a config to its launch."""

import math

from tuner.core.fields import cdiv
from tuner.core.target import Target
from tuner.kernels.gemm import device
from tuner.kernels.gemm.config import Tiles
from tuner.kernels.runtime.plan import (
    COUNTERS,
    Call,
    Descriptor,
    Launch,
    Operand,
    Plan,
    Pointer,
    Unfit,
)

_MOST_PARTIALS = 2**26  # float32 cells, so 256 MiB


def plan(call: Call, tiles: Tiles, target: Target) -> Plan:
    x, w, out = (_as_matrix(call.operands[name]) for name in ("x", "w", "out"))
    bias = call.operands.get("bias")
    (m, k), n = x.shape, w.shape[0]
    count = cdiv(m, tiles.block_m) * cdiv(n, tiles.block_n)
    if not count:
        return Plan([])
    options = tiles.options(target, tiles.num_warps, tiles.num_stages)
    described = tiles.schedule != "pointers"
    common = {
        "x": _descriptor("x", x, tiles.block_m, tiles.block_k) if described else Pointer("x"),
        "w": _descriptor("w", w, tiles.block_n, tiles.block_k) if described else Pointer("w"),
        "bias": Pointer("bias") if bias else None,
        "bias_stride": bias.strides[0] if bias else 0,
        "m": m,
        "n": n,
        "k": k,
        "BLOCK_M": tiles.block_m,
        "BLOCK_N": tiles.block_n,
        "BLOCK_K": tiles.block_k,
        "DEPENDENT": target.has_dependent_launch,
    }
    if tiles.persistent:
        specialized = tiles.schedule == "specialized"
        store_width = tiles.block_n if specialized else tiles.block_n // 2
        arguments = {
            **common,
            "out": _descriptor("out", out, tiles.block_m, store_width),
            "SPECIALIZED": specialized,
        }
        grid = (min(count, target.units),)
        return Plan([Launch(device.persistent_gemm, grid, arguments, options)])

    split = tiles.split_k > 1
    partials = Operand.dense("fp32", count, tiles.split_k, tiles.block_m, tiles.block_n)
    if split and partials.span > _MOST_PARTIALS:
        raise Unfit("split_k would need more than 256 MiB of scratch memory")
    spans = (operand.span for operand in call.operands.values())
    arguments = {
        **common,
        "out": Pointer("out"),
        "partials": Pointer("partials") if split else None,
        "counters": Pointer(COUNTERS) if split else None,
        **dict(zip(("x_row_stride", "x_k_stride"), x.strides, strict=True)),
        **dict(zip(("w_row_stride", "w_k_stride"), w.strides, strict=True)),
        **dict(zip(("out_row_stride", "out_n_stride"), out.strides, strict=True)),
        "SPLIT_K": tiles.split_k,
        "SWAP": tiles.swap,
        "TMA": described,
        "EVEN_K": k % tiles.block_k == 0,
        "OFFSET": 64 if max(spans) >= 2**31 else 32,
    }
    launch = Launch(device.tiled_gemm, (count * tiles.split_k,), arguments, options)
    return Plan([launch], {"partials": partials}, count) if split else Plan([launch])


def _as_matrix(operand: Operand) -> Operand:
    """Fold the leading dimensions, which the caller has made foldable, into rows."""
    *leading, width = operand.shape
    steps = [step for size, step in zip(leading, operand.strides, strict=False) if size > 1]
    strides = (steps[-1] if steps else width, operand.strides[-1])
    return operand._replace(shape=(math.prod(leading), width), strides=strides)


def _descriptor(name: str, matrix: Operand, *block: int) -> Descriptor:
    if not matrix.tileable:
        raise Unfit(f"tensor descriptors need the rows of {name} dense and aligned to 16 bytes")
    return Descriptor(Pointer(name), matrix.shape, matrix.strides, block)
