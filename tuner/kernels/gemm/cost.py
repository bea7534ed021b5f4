"""A config of `linear` as a tile loop, for the search's cost model."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tuner.core.dtypes import nbytes
from tuner.core.fields import Shape, cdiv
from tuner.core.target import Target
from tuner.kernels.quant.scheme import operand_bytes, scheme_of, weight_bytes
from tuner.kernels.quant.tiles import unpack_instructions
from tuner.kernels.runtime.cost import Loop, LoopModel, gemm_loop


def model(shape: Shape, target: Target) -> LoopModel:
    return LoopModel(target, partial(_loops, shape, target))


def _loops(shape: Shape, target: Target, config: Mapping[str, Any]) -> list[Loop]:
    m, n, k = (max(shape[name], 1) for name in "mnk")
    block_m, block_n, block_k = tile = config["block_m"], config["block_n"], config["block_k"]
    split_k, is_persistent = config["split_k"], config["schedule"] == "persistent"
    size, w_size, out_size = (
        operand_bytes(shape, target),
        weight_bytes(shape, 8) / 8,
        nbytes(shape["dtype"]),
    )
    scheme, is_late = scheme_of(shape).on(target), config.get("late_scales", False)
    rows, k_tiles = m / cdiv(m, block_m), cdiv(k, block_k)
    # Each split stores its partial sums and counts itself in. The last one reads them all.
    partial_bytes = 4 * rows * block_n * (split_k + 1) * (split_k > 1)
    loop = gemm_loop(
        "persistent_gemm" if is_persistent else "tiled_gemm", target, config, tile, size,
        config["num_warps"], config["num_stages"], (config["schedule"] != "pointers",) * 2,
        scheme.quantizes_activations or is_late, rows,
        w_size, unpack_instructions(scheme, shape["dtype"], is_late, target),
        programs=cdiv(m, block_m) * cdiv(n, block_n) * split_k,
        steps=k_tiles / split_k,
        max_steps=cdiv(k_tiles, split_k),
        dram_bytes=(m * size + n * w_size) * k + m * n * out_size,
        round_trips=2 * (split_k > 1),
        edge_bytes=rows * block_n * out_size + partial_bytes,
        programs_per_unit=int(is_persistent),
        staging_bytes=is_persistent * block_m * block_n * out_size // 2,
    )  # fmt: skip
    return [loop]
