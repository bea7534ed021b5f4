"""From a call of `linear` and a config to its launches."""

from typing import Any

from tuner.core.fields import cdiv
from tuner.core.target import Target
from tuner.kernels.fp8.planner import quantize
from tuner.kernels.fp8.scheme import Scales
from tuner.kernels.gemm import device
from tuner.kernels.gemm.arguments import as_matrix, given_activation_scales, weight_scales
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
_UNSCALED = Scales("none", (), 0, 0)


def plan(call: Call, tiles: Tiles, target: Target) -> Plan:
    if not call.operands["out"].span:
        return Plan([])
    if "w_scale" not in call.operands:
        if tiles.persistent:
            return _persistent(call, tiles, target)
        return _tiled(call, "x", _UNSCALED, _UNSCALED, tiles, target)
    of_w = weight_scales(call)
    if of_x := given_activation_scales(call):
        return _tiled(call, "x", of_x, of_w, tiles, target)

    fixed = Pointer("x_scale") if "x_scale" in call.operands else None
    x = as_matrix(call.operands["x"])
    first = quantize(Pointer("x"), x, "x8", of_w.quant, target, fixed_scale=fixed, block_major=True)
    scratch = {"x8": first.values, "x8_scale": first.scales}
    of_x = Scales(of_w.quant, (), *first.scales.strides)
    rest = _tiled(Call({**call.operands, **scratch}), "x8", of_x, of_w, tiles, target)
    return Plan([first.launch, *rest.launches], {**scratch, **rest.scratch}, rest.counters)


def _tiled(
    call: Call, x_name: str, of_x: Scales, of_w: Scales, tiles: Tiles, target: Target
) -> Plan:
    x, w, out = (as_matrix(call.operands[name]) for name in (x_name, "w", "out"))
    count, split, scaled = _tile_count(out, tiles), tiles.split_k > 1, of_w is not _UNSCALED
    partials = Operand.dense("fp32", count, tiles.split_k, tiles.block_m, tiles.block_n)
    if split and partials.span > _MOST_PARTIALS:
        raise Unfit("split_k would need more than 256 MiB of scratch memory")
    arguments = {
        **_common_arguments(call, x_name, tiles, target),
        "out": Pointer("out"),
        "x_scale": Pointer(f"{x_name}_scale") if scaled else None,
        "w_scale": Pointer("w_scale") if scaled else None,
        "partials": Pointer("partials") if split else None,
        "counters": Pointer(COUNTERS) if split else None,
        "x_scale_row_stride": of_x.row,
        "x_scale_k_stride": of_x.column,
        "w_scale_row_stride": of_w.row,
        "w_scale_k_stride": of_w.column,
        "x_row_stride": x.strides[0],
        "x_k_stride": x.strides[1],
        "w_row_stride": w.strides[0],
        "w_k_stride": w.strides[1],
        "out_row_stride": out.strides[0],
        "out_n_stride": out.strides[1],
        "SPLIT_K": tiles.split_k,
        "SWAP": tiles.swap,
        "TMA": tiles.schedule != "pointers",
        "EVEN_K": x.shape[1] % tiles.block_k == 0,
        "OFFSET": 64 if any(operand.span >= 2**31 for operand in call.operands.values()) else 32,
        "BLOCK_SCALED": of_w.quant == "fp8_block",
    }
    options = tiles.options(target, tiles.num_warps, tiles.num_stages)
    launch = Launch(device.tiled_gemm, (count * tiles.split_k,), arguments, options)
    return Plan([launch], {"partials": partials}, count) if split else Plan([launch])


def _persistent(call: Call, tiles: Tiles, target: Target) -> Plan:
    out = as_matrix(call.operands["out"])
    arguments = {
        **_common_arguments(call, "x", tiles, target),
        "out": _descriptor("out", out, tiles.block_m, tiles.block_n // 2),
    }
    grid = (min(_tile_count(out, tiles), target.units),)
    options = tiles.options(target, tiles.num_warps, tiles.num_stages)
    return Plan([Launch(device.persistent_gemm, grid, arguments, options)])


def _common_arguments(call: Call, x_name: str, tiles: Tiles, target: Target) -> dict[str, Any]:
    x, w, bias = as_matrix(call.operands[x_name]), call.operands["w"], call.operands.get("bias")
    plain = tiles.schedule == "pointers"
    return {
        "x": Pointer(x_name) if plain else _descriptor(x_name, x, tiles.block_m, tiles.block_k),
        "w": Pointer("w") if plain else _descriptor("w", w, tiles.block_n, tiles.block_k),
        "bias": Pointer("bias") if bias else None,
        "bias_stride": bias.strides[0] if bias else 0,
        "m": x.shape[0],
        "n": w.shape[0],
        "k": w.shape[1],
        "BLOCK_M": tiles.block_m,
        "BLOCK_N": tiles.block_n,
        "BLOCK_K": tiles.block_k,
        "DEPENDENT": target.has_dependent_launch,
    }


def _tile_count(out: Operand, tiles: Tiles) -> int:
    return cdiv(out.shape[0], tiles.block_m) * cdiv(out.shape[1], tiles.block_n)


def _descriptor(name: str, matrix: Operand, *block: int) -> Descriptor:
    if not matrix.tileable:
        raise Unfit(f"tensor descriptors need the rows of {name} dense and aligned to 16 bytes")
    return Descriptor(Pointer(name), matrix.shape, matrix.strides, block)
