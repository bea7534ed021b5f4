"""A config of `moe` as the tile loops of its two GEMMs, for the search's cost model.

Routing, sorting and combining cost every config of a path the same, and are left out.
"""

from collections.abc import Mapping
from functools import cache
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from tuner.core.dtypes import nbytes
from tuner.core.fields import Shape, cdiv
from tuner.core.target import Target
from tuner.kernels.moe.activations import ACTIVATIONS
from tuner.kernels.moe.config import Gemm, Gemv, Specialized, Swapped
from tuner.kernels.quant.cost import gemv_loop, specialized_loop
from tuner.kernels.quant.scheme import operand_bytes, scheme_of, weight_bytes
from tuner.kernels.quant.tiles import unpack_instructions
from tuner.kernels.runtime.cost import Loop, LoopModel, gemm_loop

_POPULARITY_DEVIATION = 0.8  # of the logarithm of an expert's share of the tokens
_GEMM_FIELDS = ("n", "k", "warps", "stages", "tma", "resident")  # in the order of `Gemm`
_GEMM_OF = {name: itemgetter(*(f"{name}_{f}" for f in _GEMM_FIELDS)) for name in ("up", "down")}
_SHARED_FIELDS = (
    "block_m", "swap", "short_tiles", "path", "waves_per_eu", "matrix_instr_nonkdim", "late_scales",
)  # fmt: skip


class _Matrix(NamedTuple):
    """One expert's weights in one GEMM."""

    name: str
    rows: int
    k: int


def model(shape: Shape, target: Target) -> LoopModel:
    return LoopModel(target, _Layer(shape, target).loops)


class _Layer:
    def __init__(self, shape: Shape, target: Target) -> None:
        self._shape, self._target, self._size = shape, target, weight_bytes(shape, 8) / 8
        self._tokens, self._top_k = max(shape["m"], 1), min(shape["top_k"], shape["experts"])
        draw = np.random.RandomState(0)
        shares = draw.lognormal(0, _POPULARITY_DEVIATION, int(shape["experts"]))
        counts = draw.multinomial(self._tokens * self._top_k, shares / shares.sum())
        self._counts = np.minimum(counts[counts > 0], self._tokens)  # of the experts in use
        parts = ACTIVATIONS[shape["activation"]].parts
        self._up = _Matrix("up", parts * shape["n"], shape["k"])
        self._down = _Matrix("down", shape["k"], shape["n"])
        # Far fewer GEMMs than configs: a config is any up with any down.
        self._gemm, self._row_tiles = cache(self._grouped_gemm), cache(self._count_row_tiles)

    def loops(self, config: Mapping[str, Any]) -> list[Loop]:
        path, matrices = config["path"], (self._up, self._down)
        if path in ("tokenwise", "joined"):
            return [self._gemv(config, matrix) for matrix in matrices]
        if path == "streamed":
            return [self._streamed(config, matrix) for matrix in matrices]
        if path == "swapped":
            return [self._swapped(Swapped(**config), matrix) for matrix in matrices]
        if path == "specialized":
            return [self._specialized(Specialized(**config), matrix) for matrix in matrices]
        if path == "gemv":
            return self._packed_gemvs(Gemv(**config))
        shared = tuple(map(config.get, _SHARED_FIELDS, repeat(0)))
        return [self._gemm(matrix, _GEMM_OF[matrix.name](config), shared) for matrix in matrices]

    def _count_row_tiles(self, block_m: int, short_tiles: bool) -> tuple[int, float]:
        """How many, and their mean height as a share of `block_m`."""
        tiles = int(np.ceil(self._counts / block_m).sum())
        halves = int(np.ceil(2 * self._counts / block_m).sum())
        return tiles, halves / (2 * tiles) if short_tiles else 1.0

    def _grouped_gemm(
        self, matrix: _Matrix, fields: tuple[Any, ...], shared: tuple[Any, ...]
    ) -> Loop:
        gemm, config = Gemm(*fields), dict(zip(_SHARED_FIELDS, shared, strict=True))
        block_m, is_up = config["block_m"], matrix is self._up
        tiles, height = self._row_tiles(block_m, config["short_tiles"] and not gemm.is_persistent)
        pairs, steps = int(self._counts.sum()), cdiv(matrix.k, gemm.block_k)
        out_size = nbytes(self._shape["dtype"])
        scheme, is_late = scheme_of(self._shape).on(self._target), config["late_scales"]
        loop = gemm_loop(
            "grouped_gemm", self._target, config, (block_m, gemm.block_n, gemm.block_k),
            operand_bytes(self._shape, self._target), gemm.num_warps, gemm.num_stages,
            (gemm.tma and not is_up, gemm.tma), scheme.quantizes_activations or is_late,
            pairs / tiles, self._size,
            unpack_instructions(scheme, self._shape["dtype"], is_late, self._target),
            programs=tiles * cdiv(matrix.rows, gemm.block_n),
            steps=steps,
            max_steps=steps,
            dram_bytes=len(self._counts) * matrix.rows * matrix.k * self._size
            + pairs * (matrix.rows + matrix.k) * out_size / 2,
            round_trips=1 + is_up,  # the tile's expert, then its tokens
            edge_bytes=pairs / tiles * gemm.block_n * out_size,
            programs_per_unit=gemm.programs_per_unit,
            staging_bytes=gemm.is_persistent * block_m * gemm.block_n * out_size // 2,
        )  # fmt: skip
        return loop._replace(matrix_clocks=height * loop.matrix_clocks)

    def _streamed(self, config: Mapping[str, Any], matrix: _Matrix) -> Loop:
        """Two consumer warpgroups, fed by a producer that hides their prologues."""
        gemm = Gemm(config["width"], config["depth"], 8, config["stages"], True, 1)
        loop = self._gemm(matrix, gemm, (config["block_m"], False, False, "streamed", 0, 0, 0))
        return loop._replace(kernel="streamed_moe", round_trips=0, registers=0)

    def _swapped(self, config: Swapped, matrix: _Matrix) -> Loop:
        """As `_streamed`, but only an expert's last 16 pairs are padded."""
        gemm = Gemm(config.block_n, config.block_k, 8, config.num_stages(self._target), True, 1)
        loop = self._gemm(matrix, gemm, (config.block_m, True, False, "swapped", 0, 0, 0))
        tiles = self._row_tiles(config.block_m, False)[0]
        height = 16 * self._row_tiles(16, False)[0] / (tiles * config.block_m)
        return loop._replace(
            kernel="swapped_moe", round_trips=0, registers=0,
            matrix_clocks=height * loop.matrix_clocks, operand_bytes=height * loop.operand_bytes,
        )  # fmt: skip

    def _specialized(self, config: Specialized, matrix: _Matrix) -> Loop:
        tiles, span = self._row_tiles(config.block_m, False)[0], config.span
        span = 1 if matrix is self._up else span
        steps, tokens = span * cdiv(matrix.k, config.block_k), float(self._counts.sum()) / tiles
        grid = {
            "programs": tiles * cdiv(matrix.rows, span * config.block_n),
            "steps": steps,
            "max_steps": steps,
            "dram_bytes": len(self._counts) * matrix.rows * matrix.k * self._size,
            "round_trips": 0,
        }
        layer = self._shape, self._target
        return specialized_loop("specialized_moe", config.tile, *layer, tokens, grid)

    def _packed_gemvs(self, config: Gemv) -> list[Loop]:
        up, down, layer = self._up, self._down, (self._shape, self._target)
        return [
            gemv_loop("gemv_up", config.up, *layer, self._tokens * self._top_k * up.rows, up.k),
            gemv_loop(
                "gemv_down", config.down, *layer, self._tokens * down.rows, self._top_k * down.k
            ),
        ]

    def _gemv(self, config: Mapping[str, Any], matrix: _Matrix) -> Loop:
        """Weights go straight to registers, once for each pair, and only occupancy hides that."""
        block_n, block_k = config[f"{matrix.name}_n"], config[f"{matrix.name}_k"]
        pairs, is_up = self._tokens * self._top_k, matrix is self._up
        k = matrix.k * (1 if is_up else self._top_k)
        steps, threads = cdiv(k, block_k), config["warps"] * self._target.chip.wave
        weights = block_n * block_k
        return Loop(
            "tokenwise_moe",
            programs=(pairs if is_up else self._tokens) * cdiv(matrix.rows, block_n),
            steps=steps,
            max_steps=steps,
            num_warps=config["warps"],
            num_stages=1,
            shared_bytes=4 * block_n * config["warps"],
            registers=weights * (self._size / 4 + 1 / 8) / threads,
            load_bytes=(block_n * self._size + 2) * k / steps,
            run_bytes=min(block_k, matrix.k) * self._size,
            dram_bytes=pairs * matrix.rows * matrix.k * self._size,
            instructions=2.5 * weights + 32 * threads,
            barriers=0,
            round_trips=1 if is_up or config["path"] == "joined" else 2,
            waves_per_eu=config.get("waves_per_eu", 0),
        )
