"""out = x @ w.T + bias, for x [m, k] and w [n, k]: from a call and a config to its launches."""

from typing import Any

from tuner.core.dtypes import nbytes
from tuner.core.fields import cdiv, next_power_of_two
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.kernels.gemm.arguments import (
    as_matrix,
    descriptor_of,
    given_activation_scales,
    weight_scales,
)
from tuner.kernels.gemm.config import SKINNY_ROWS, Tiles
from tuner.kernels.gemm.kernel.schedules import persistent_gemm, tiled_gemm
from tuner.kernels.gemm.kernel.tile import Constants
from tuner.kernels.quant.arguments import Scales, packing_of
from tuner.kernels.quant.kernel.fp8 import quantize
from tuner.kernels.quant.kernel.packed import packed_constants
from tuner.kernels.quant.scheme import BLOCK, FP8_MAX, UNQUANTIZED
from tuner.kernels.quant.tiles import packed_options
from tuner.kernels.runtime.options import xcd_count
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

_MAX_PARTIALS = 2**26  # of float32, so 256 MiB
_FEW_SUMS = 2048  # of each partial sum: so few fit any program's registers
_MAX_ROWS = 2**31 - 256  # rounded up to whole tiles, they are still counted in 32 bits
_UNSCALED = Scales(UNQUANTIZED)


def plan(call: Call, config: Config, target: Target) -> Plan:
    planned = _plan(call, Tiles.read(config), target)
    if (partials := planned.scratch.get("partials")) and partials.span > _MAX_PARTIALS:
        raise Unfit("split_k would need more than 256 MiB of scratch memory")
    return planned


def _plan(call: Call, tiles: Tiles, target: Target) -> Plan:
    schedule = {"persistent": _persistent, "specialized": _specialized}.get(tiles.schedule, _tiled)
    if not call.operands["out"].span:
        return Plan([])
    if as_matrix(call.operands["out"]).shape[0] > _MAX_ROWS:
        raise Unfit(f"the Triton kernels take at most {_MAX_ROWS:,} rows in one call")
    if tiles.is_specialized and packing_of(call, "w"):
        # Gluon is experimental, so the other schedules must not depend on importing it.
        from tuner.kernels.gemm.kernel.hopper.packed import plan_specialized

        return plan_specialized(call, tiles, target)
    if tiles.schedule == "gemv":
        from tuner.kernels.gemm.kernel.gemv import plan_gemv

        return plan_gemv(call, tiles, target)
    if "w_scale" not in call.operands:
        return schedule(call, "x", _UNSCALED, _UNSCALED, tiles, target)
    of_w = weight_scales(call)
    if of_w.scheme.on(target).is_widened:
        return schedule(call, "x", _UNSCALED, of_w, tiles, target)
    if (of_x := given_activation_scales(call)) or tiles.quantizes:
        return schedule(call, "x", of_x or _UNSCALED, of_w, tiles, target)

    fixed = Pointer("x_scale") if "x_scale" in call.operands else None
    x = as_matrix(call.operands["x"])
    strides = _scale_strides(x, tiles, target)
    first = quantize(
        Pointer("x"), x, "x8", of_w.scheme, target, fixed_scale=fixed, scale_strides=strides
    )
    scratch = {"x8": first.values, "x8_scale": first.scales}
    of_x = Scales(of_w.scheme, (), *first.scales.strides)
    rest = schedule(Call({**call.operands, **scratch}), "x8", of_x, of_w, tiles, target)
    return Plan([first.launch, *rest.launches], {**scratch, **rest.scratch}, rest.counters)


def _scale_strides(x: Operand, tiles: Tiles, target: Target) -> tuple[int, int]:
    """Of the activations' scales. Those of neighbouring rows lie side by side, for one dense load.

    On Hopper a skinny tile's step was measured to wait for that load, so there they lie row by
    row, and most steps hit L1. Rows are padded, so that every k specializes alike.
    """
    if target.chip.matrix == "wgmma" and tiles.block_m <= SKINNY_ROWS:
        return 16 * cdiv(max(x.shape[1], 1), 16 * BLOCK), 1
    return 1, x.shape[0]


def _tiled(
    call: Call, x_name: str, of_x: Scales, of_w: Scales, tiles: Tiles, target: Target
) -> Plan:
    x, w, out = (as_matrix(call.operands[name]) for name in (x_name, "w", "out"))
    count, split = tiles.count(*out.shape), tiles.split_k > 1
    programs = slots = count * tiles.split_k
    shares: dict[str, int | None] = dict.fromkeys(("whole_tiles", "share", "pitch"))
    if tiles.streams:
        stream = tiles.stream_k(count, x.shape[1], target.units)
        shares = {name: getattr(stream, name) for name in shares}
        # Neither buffer is ever empty, so that a size which shares nothing runs the same binary.
        programs, count = stream.whole_tiles + stream.sharers, max(stream.shared_tiles, 1)
        slots = stream.sharers + count
    partials = Operand.dense("fp32", slots, tiles.block_m, tiles.block_n)
    packing = packing_of(call, "w")
    quantizes = tiles.quantizes and not of_x.scheme.is_quantized
    arguments = {
        **_common_arguments(call, x_name, of_x, of_w, tiles, target),
        **shares,
        "out": Pointer("out"),
        "partials": Pointer("partials") if split else None,
        "counters": Pointer(COUNTERS) if split else None,
        "x_row_stride": x.strides[0],
        "x_k_stride": x.strides[1],
        "w_row_stride": w.strides[0],
        "w_k_stride": w.strides[1],
        "out_row_stride": out.strides[0],
        "out_n_stride": out.strides[1],
        "C": _constants(
            call,
            of_w,
            tiles,
            target,
            SPLIT_K=tiles.split_k,
            STREAM_K=tiles.streams,
            SUM_ROWS=_sum_rows(tiles),
            SWAP=tiles.swap,
            EVEN_K=x.shape[1] % tiles.block_k == 0,
            FP8_MAX=FP8_MAX[w.dtype] if quantizes else 0.0,
            XCDS=xcd_count(target),
            PACKED=packed_constants(packing, tiles.packed, target) if packing else "",
        ),
    }
    k_bytes = nbytes(w.dtype if tiles.quantizes else x.dtype, tiles.block_k)
    options = tiles.options(target, tiles.num_warps, tiles.num_stages, k_bytes)
    options |= packed_options(tiles.packed, target) if packing else {}
    launch = Launch(tiled_gemm, (programs,), arguments, options)
    return Plan([launch], {"partials": partials}, count) if split else Plan([launch])


def _sum_rows(tiles: Tiles) -> int:
    """Under stream-K, about a tile's worth is loaded at once. More would cost occupancy, or spill,
    in the programs of whole waves too.
    """
    if not tiles.streams:
        return tiles.block_m
    fewest = min(_FEW_SUMS // tiles.block_n, tiles.block_m)
    return max(tiles.block_m // next_power_of_two(tiles.split_k), fewest)


def _persistent(
    call: Call, x_name: str, of_x: Scales, of_w: Scales, tiles: Tiles, target: Target
) -> Plan:
    out = as_matrix(call.operands["out"])
    arguments = {
        **_common_arguments(call, x_name, of_x, of_w, tiles, target),
        "C": _constants(call, of_w, tiles, target),
        "out": descriptor_of("out", out, tiles.block_m, tiles.head_n // 2),
        "out_tail": descriptor_of("out", out, tiles.block_m, tiles.tail_n)
        if tiles.tail_n
        else None,
    }
    grid = (min(tiles.count(*out.shape), target.units),)
    options = tiles.options(target, tiles.num_warps, tiles.num_stages)
    return Plan([Launch(persistent_gemm, grid, arguments, options)])


def _specialized(
    call: Call, x_name: str, of_x: Scales, of_w: Scales, tiles: Tiles, target: Target
) -> Plan:
    from tuner.kernels.gemm.kernel.hopper.dense import plan_dense

    common = _common_arguments(call, x_name, of_x, of_w, tiles, target)
    return plan_dense(call, x_name, common, tiles.dense, target)


def _common_arguments(
    call: Call, x_name: str, of_x: Scales, of_w: Scales, tiles: Tiles, target: Target
) -> dict[str, Any]:
    x, w, bias = as_matrix(call.operands[x_name]), call.operands["w"], call.operands.get("bias")

    def source(name: str, matrix: Operand, rows: int) -> Pointer | Descriptor:
        if tiles.uses_tma:
            return descriptor_of(name, matrix, rows, tiles.block_k)
        return Pointer(name, as_bytes=name == "w" and of_w.scheme.on(target).is_widened)

    return {
        "x": source(x_name, x, tiles.block_m),
        "w": source("w", w, tiles.head_n),
        "w_tail": source("w", w, tiles.tail_n) if tiles.tail_n else None,
        "bias": Pointer("bias") if bias else None,
        "bias_stride": bias.strides[0] if bias else 0,
        "x_scale": Pointer(f"{x_name}_scale") if of_x.scheme.is_quantized else None,
        "w_scale": Pointer("w_scale") if of_w.scheme.is_quantized else None,
        "x_scale_row_stride": of_x.row,
        "x_scale_k_stride": of_x.column,
        "w_scale_row_stride": of_w.row,
        "w_scale_k_stride": of_w.column,
        "m": x.shape[0],
        "n": call.operands["out"].shape[-1],
        "k": x.shape[1],
    }


def _constants(call: Call, of_w: Scales, tiles: Tiles, target: Target, **others: Any) -> Constants:
    by_pointer = (
        operand
        for name, operand in call.operands.items()
        if not tiles.persistent or name.endswith(("bias", "_scale"))
    )
    return Constants(
        tiles.block_m,
        tiles.head_n,
        tiles.block_k,
        target.has_dependent_launch,
        TAIL_N=tiles.tail_n,
        TMA=tiles.uses_tma,
        INT64_OFFSETS=any(operand.span >= 2**31 for operand in by_pointer),
        BLOCK_SCALED=of_w.scheme.block is not None,
        **others,
    )
