"""What a Triton config of `linear` holds, and the rules that it must obey."""

from dataclasses import dataclass
from typing import NamedTuple

from tuner.core.dtypes import nbytes
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape, cdiv
from tuner.core.target import Target
from tuner.kernels.gemm.arguments import descriptor_problem
from tuner.kernels.gemm.dense_tiles import DenseTile
from tuner.kernels.quant.gemv import GemvTile, gemv_problem
from tuner.kernels.quant.scheme import BLOCK, scheme_of, tile_bytes
from tuner.kernels.quant.specialized import SpecializedTile, specialized_problem
from tuner.kernels.quant.tiles import PackedTile
from tuner.kernels.runtime.options import TritonConfig

TMA_SCHEDULES = ("descriptors", "persistent", "stream_descriptors")
SCHEDULES = ("pointers", "stream_pointers", "quantizing", "specialized", "gemv", *TMA_SCHEDULES)
# A power of two, or the sum of two: a head, and a tail that has an accumulator of its own.
WIDTHS = (16, 32, 48, 64, 80, 96, 128, 144, 160, 192, 256)
# Those whose parts can each lie within one block of scales.
BLOCK_SCALED_WIDTHS = (16, 32, 48, 64, 96, 128, 192)
SKINNY_ROWS = 32  # a tile of up to this many is bound by memory

_LEAST_SAVING = 1 / 8  # of a tile's steps. For less, stream-K leaves the last wave whole


class StreamK(NamedTuple):
    """Whole waves have a program for each tile. The steps of the other tiles are shared out.

    Those steps are numbered tile by tile, `pitch` apart, and each sharer takes the next `share`.
    So it works on one tile or two, and sharer + tile numbers its partial sums without a clash.
    """

    whole_tiles: int
    shared_tiles: int
    share: int
    pitch: int

    @property
    def sharers(self) -> int:
        return cdiv(self.shared_tiles * self.pitch, self.share)


@dataclass(frozen=True, kw_only=True)
class Tiles(TritonConfig):
    block_m: int
    block_n: int
    block_k: int
    split_k: int = 1
    swap: bool = False
    late_scales: bool = False
    overlap: bool = False
    fit_n: bool = False
    schedule: str = "pointers"
    num_warps: int = 4
    num_stages: int = 2

    @property
    def persistent(self) -> bool:
        return self.schedule == "persistent"

    @property
    def streams(self) -> bool:
        return self.schedule.startswith("stream_")

    @property
    def is_specialized(self) -> bool:
        return self.schedule == "specialized"

    @property
    def quantizes(self) -> bool:
        return self.schedule == "quantizing"

    @property
    def uses_tma(self) -> bool:
        return self.schedule in TMA_SCHEDULES

    @property
    def head_n(self) -> int:
        return 1 << self.block_n.bit_length() - 1

    @property
    def tail_n(self) -> int:
        return self.block_n - self.head_n

    @property
    def packed(self) -> PackedTile:
        return PackedTile(*(getattr(self, name) for name in PackedTile._fields))

    @property
    def specialized(self) -> SpecializedTile:
        return SpecializedTile(*self.packed[:5])

    @property
    def dense(self) -> DenseTile:
        return DenseTile(*(getattr(self, name) for name in DenseTile._fields))

    @property
    def gemv(self) -> GemvTile:
        return GemvTile(self.block_n, self.block_k, self.num_warps)

    def promotes(self, shape: Shape, target: Target) -> bool:
        """Whether each step's product needs an accumulator of its own, beside the sum."""
        scheme = scheme_of(shape).on(target)
        return scheme.quantizes_activations or scheme.block is not None or self.late_scales

    def count(self, m: int, n: int) -> int:
        return cdiv(m, self.block_m) * cdiv(n, self.block_n)

    def stream_k(self, tiles: int, k: int, units: int) -> StreamK:
        """At most one sharer for each unit, and `split_k` for each shared tile."""
        steps, left = max(cdiv(k, self.block_k), 1), tiles % units
        share, pitch = cdiv(left * steps, units), steps
        if left * self.split_k <= units:  # then no sharer has to start a second tile
            share = cdiv(steps, self.split_k)
            pitch += -steps % share
        shared = left if share <= (1 - _LEAST_SAVING) * steps else 0
        return StreamK(tiles - shared, shared, share, pitch)

    def stage_bytes(self, shape: Shape, target: Target) -> int:
        staged = tile_bytes(shape, target, self.block_m, self.block_n, self.block_k)
        return staged + self.quantizes * self.block_m * self.block_k * (nbytes(shape["dtype"]) - 1)

    def check(self, shape: Shape, target: Target) -> None:
        scheme = scheme_of(shape)
        if self.is_specialized and not scheme.is_packed:
            if self.swap:
                raise BadInput("for these weights, the specialized schedule has no swap")
            self.require("num_warps", least=1, most=32)  # which it sets itself
            self.packed.check(scheme)
            self.dense.check(shape, target)
            return
        if self.fit_n:
            raise BadInput("fit_n is for the specialized schedule, on weights that are not packed")
        self.require("block_m", least=16, most=256, power_of_two=True)
        if self.block_n not in (widths := BLOCK_SCALED_WIDTHS if scheme.block else WIDTHS):
            listed = ", ".join(map(str, widths))
            raise BadInput(f"block_n must be one of {listed}, not {quoted(self.block_n)}")
        self.require("block_k", least=16, most=1024, power_of_two=True)
        self.require("split_k", least=1, most=32)
        self.require("num_stages", least=1, most=16)
        self.require_warps("num_warps", target=target)
        if self.schedule not in SCHEDULES:
            raise BadInput(
                f"schedule must be one of {', '.join(SCHEDULES)}, not {quoted(self.schedule)}"
            )
        if self.stage_bytes(shape, target) > target.chip.shared_bytes:
            raise BadInput(f"one stage of these tiles overflows shared memory on {target.arch}")
        scheme.check_tile(self.head_n, self.block_k)
        self.packed.check(scheme)
        if self.tail_n and (scheme.is_packed or self.swap or self.split_k > 1 or self.quantizes):
            raise BadInput(
                "block_n must be a power of two with swap, split_k, 4-bit weights "
                "or the quantizing schedule"
            )
        if self.streams and self.split_k == 1:
            raise BadInput(f"the {self.schedule} schedule needs a split_k of 2 or more")
        can_quantize = scheme.block == self.block_k and scheme.on(target).quantizes_activations
        if self.quantizes and not can_quantize:
            raise BadInput(
                f"the quantizing schedule needs fp8_block, a chip with fp8 and block_k {BLOCK}"
            )
        if self.uses_tma:
            self._check_descriptors(shape, target)
        if self.is_specialized:
            if problem := specialized_problem(shape, target, shape["n"], shape["k"]):
                raise BadInput(problem)
            self.specialized.check(shape, target)
        if self.schedule == "gemv":
            if problem := gemv_problem(shape, target, shape["k"]):
                raise BadInput(problem)
            self.gemv.check()

    def _check_descriptors(self, shape: Shape, target: Target) -> None:
        if scheme_of(shape).is_packed:
            raise BadInput(f"the {self.schedule} schedule takes no {shape['quant']}")
        if not target.has_tma:
            raise BadInput(f"{target.arch} has no tensor descriptors")
        if problem := descriptor_problem(shape, stores=self.persistent):
            raise BadInput(problem)
        if self.persistent and (self.swap or self.split_k > 1):
            raise BadInput("the persistent schedule takes neither swap nor split_k")
