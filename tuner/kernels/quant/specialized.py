"""Tiles of Hopper's warp-specialized kernels for 4-bit weights, and what they take of an SM."""

from typing import NamedTuple

from tuner.core.dtypes import DTYPES
from tuner.core.errors import BadInput
from tuner.core.fields import Shape
from tuner.core.target import Target
from tuner.kernels.quant.packing import WHOLE_ROW, PackedScheme
from tuner.kernels.quant.scheme import INT4_SCHEMES, scheme_of

MAX_STAGES = 8  # each has a named barrier
SKINNY_TOKENS = 32
LINE_ROWS = 8  # whose words of one slab make one swizzled line of shared memory

AXES = {
    "block_m": (16, 32, 64, 128),
    "block_n": (64, 128, 256),
    "block_k": (128, 256),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5, 6, 8),
}

_REGISTERS = 2**16
_WORKER_WARPS = 4  # registers are handed out by warpgroups
_MAX_RESIDENT = 3
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each program
_SMALL_BYTES = 1024  # of mbarriers and a queue


def words_per_step(scheme: PackedScheme, bits: int, block_k: int) -> int:
    """Of a row's scales or zero points. Several steps may share one."""
    return max(block_k * bits // (32 * (scheme.group or WHOLE_ROW)), 1)


class SpecializedTile(NamedTuple):
    """`block_n` rows of weights by up to `block_m` tokens. `num_warps` counts the consumers'."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int

    @property
    def producer_warps(self) -> int:
        return 1 if self.block_m <= SKINNY_TOKENS else 2

    @property
    def worker_registers(self) -> int:
        """The producer holds an address for each row that it gathers."""
        return 56 if self.block_m > 64 else 48

    @property
    def consumer_registers(self) -> int:
        """The sums, and beside them a slice of weights, words, scales and addresses."""
        return self.block_m * self.block_n // (32 * self.num_warps) + 72

    def max_registers(self, resident: int) -> int:
        """On average over all its warps. A lone warpgroup could not use more than two get."""
        warps = max(resident, 8 // self.num_warps) * (self.num_warps + _WORKER_WARPS)
        return _REGISTERS // (32 * warps) // 8 * 8

    def has_registers_for(self, resident: int) -> bool:
        total = self.max_registers(resident) * (self.num_warps + _WORKER_WARPS)
        left = (total - self.worker_registers * _WORKER_WARPS) // self.num_warps
        return left // 8 * 8 >= self.consumer_registers

    def shared_bytes(self, scheme: PackedScheme, scales: str, has_zeros: bool) -> int:
        words = self.block_k // 8 + words_per_step(scheme, DTYPES[scales].bits, self.block_k)
        words += has_zeros * words_per_step(scheme, 8, self.block_k)
        stage = 2 * self.block_m * self.block_k + 4 * words * self.block_n
        return self.num_stages * stage + _SMALL_BYTES

    def resident(self, shared_bytes: int, target: Target) -> int:
        """Programs that fit an SM together."""
        fit = (target.chip.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)
        return max(filter(self.has_registers_for, range(1, min(fit, _MAX_RESIDENT) + 1)), default=0)

    def resident_for(self, shape: Shape, target: Target) -> int:
        """With zero points, since a shape does not say that it has none."""
        scheme = scheme_of(shape)
        assert isinstance(scheme, PackedScheme)
        scales = scheme.scales or shape["dtype"]
        return self.resident(self.shared_bytes(scheme, scales, scheme in INT4_SCHEMES), target)

    def is_promising(self, shape: Shape, target: Target) -> bool:
        """With all the stages that cost no resident program, and enough warps on an SM.

        Two stages pay only for a second tall program, and the largest steps leave too few stages.
        """
        resident = self.resident_for(shape, target)
        deeper = (self._replace(num_stages=s) for s in AXES["num_stages"] if s > self.num_stages)
        is_tall = self.block_m == 128
        return (
            resident > max((each.resident_for(shape, target) for each in deeper), default=0)
            and (resident > 1 or is_tall or (self.num_warps == 8 and self.block_m > SKINNY_TOKENS))
            and (self.num_stages > 2 or (is_tall and resident > 1))
            and self.block_n * self.block_k < 256 * 256
        )

    def check(self, shape: Shape, target: Target) -> None:
        for name, values in (AXES | {"num_stages": range(2, MAX_STAGES + 1)}).items():
            if getattr(self, name) not in values:
                listed = ", ".join(map(str, values))
                raise BadInput(f"in a specialized tile, {name} must be one of {listed}")
        if self.block_n not in (16 * self.num_warps, 32 * self.num_warps):
            raise BadInput("in a specialized tile, block_n must be 16 or 32 for each warp")
        if not self.resident_for(shape, target):
            raise BadInput(f"this specialized tile overflows an SM of {target.arch}")


def deepest_tile(
    block_m: int, block_n: int, block_k: int, num_warps: int, resident: int,
    shape: Shape, target: Target,
) -> SpecializedTile:  # fmt: skip
    """With the most stages under which `resident` programs fit an SM, or else as many as can."""
    tiles = (
        SpecializedTile(block_m, block_n, block_k, num_warps, stages)
        for stages in reversed(AXES["num_stages"])
        if stages > 2
    )
    return max(tiles, key=lambda tile: min(tile.resident_for(shape, target), resident))


def usual_tile(block_m: int, block_n: int, shape: Shape, target: Target) -> SpecializedTile:
    """Of those of its size, the one that was mostly fastest on an H200."""
    is_shallow = block_n == 256 or (block_m, block_n) in ((64, 64), (128, 128))
    resident = 2 if block_m <= SKINNY_TOKENS or (block_m, block_n) == (64, 64) else 1
    block_k, warps = 128 if is_shallow else 256, 4 if block_n == 64 else 8
    return deepest_tile(block_m, block_n, block_k, warps, resident, shape, target)


def specialized_problem(shape: Shape, target: Target, n: int, *depths: int) -> str | None:
    """Why no such tile suits matrices whose rows are a multiple of `n`, and `depths` long."""
    if target.chip.matrix != "wgmma":
        return f"specialized tiles are for Hopper, not for {target.arch}"
    if not scheme_of(shape).is_packed:
        return "specialized tiles are for 4-bit weights"
    if not (n and all(depths)) or n % LINE_ROWS or any(k % 16 for k in depths):
        return f"specialized tiles need a multiple of {LINE_ROWS} rows, each of a multiple of 16"
    return None
