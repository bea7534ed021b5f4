"""Tiles for packed weights, from which `linear` and `moe` make their defaults and first trials."""

from typing import NamedTuple

from tuner.core.errors import BadInput
from tuner.core.target import Target
from tuner.kernels.quant.base import QuantScheme
from tuner.kernels.quant.packing import PackedScheme
from tuner.kernels.quant.scheme import INT4_SCHEMES
from tuner.kernels.runtime.options import is_rdna

_MAX_WEIGHTS_PER_THREAD = 256  # in one step
_MAX_SPANS = 8  # dots in one step, with late scales


class PackedTile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    swap: bool = True
    late_scales: bool = False
    overlap: bool = False

    def check(self, scheme: QuantScheme) -> None:
        if self.late_scales and not (self.swap and scheme in INT4_SCHEMES):
            raise BadInput("late_scales needs swap, and int4 weights")
        if self.overlap and (self.late_scales or not (self.swap and scheme.is_packed)):
            raise BadInput("overlap needs swap and 4-bit weights, without late_scales")


def uses_wgmma(tile: PackedTile, target: Target) -> bool:
    """With the weights in registers."""
    is_tall = tile.swap and tile.block_n >= 64 and tile.num_warps >= 4
    return is_tall and target.chip.matrix == "wgmma"


def packed_options(tile: PackedTile, target: Target) -> dict[str, int]:
    """Seven skinny programs fit an SM's shared memory, but ptxas would take registers for six."""
    is_skinny = tile[:4] == (16, 64, 128, 4) and not tile.late_scales
    return {"maxnreg": 72} if is_skinny and uses_wgmma(tile, target) else {}


def packed_tiles(rows: int, scheme: QuantScheme, target: Target) -> list[PackedTile]:
    """For batches of `rows`, a power of two from 16. The first is the default."""
    is_amd, has_room = target.vendor == "amd", not is_rdna(target)
    if rows <= 32:
        block_k, stages = (256 if is_amd and has_room else 128), (2 if is_amd else 4)
        sizes = [
            (64, block_k, 4),
            (64, 384 - block_k, 4),
            (128, 128, 4),
            (32, 256, 2),
            (128, 128, 8),
        ]
        tiles = [PackedTile(rows, n, k, warps, stages) for n, k, warps in sizes]
        if scheme not in INT4_SCHEMES:
            return tiles
        late = [tile._replace(late_scales=True) for tile in tiles]
        # AMD chips scale bf16 weights in float32, at four times the instructions.
        return late + tiles[:2] if is_amd and _group(scheme) >= 64 else tiles + late[:2]
    if is_amd:  # its waves share rows of weights, which each would widen for itself
        block_k = 64 if has_room else 32
        sizes = [(128, block_k, 8), (128, block_k, 4), (64, 2 * block_k, 4), (256, block_k, 8)]
        tiles = [PackedTile(min(rows, 128), n, k, warps, 2, False) for n, k, warps in sizes]
        tiles.append(PackedTile(64, 128, 64, 4, 2, late_scales=scheme in INT4_SCHEMES))
        return tiles + [PackedTile(256, 128, block_k, 8, 2, False)] * (rows >= 256)
    stages = 4 if target.chip.matrix == "wgmma" else 3
    sizes = [(128, 64, 8), (128, 64, 4), (64, 128, 4), (128, 128, 8), (256, 64, 8)]
    tiles = [PackedTile(min(rows, 128), n, k, warps, stages) for n, k, warps in sizes]
    tiles += [PackedTile(256, n, 64, n // 16, stages) for n in (128, 64) if rows >= 256]
    if target.chip.matrix != "wgmma":
        return tiles
    # The widest tile reads least from L2, but has an SM to itself: nothing else hides its waits.
    return [tiles[0], *(tile._replace(overlap=True) for tile in (tiles[4], *tiles[:4], *tiles[5:]))]


def packed_axes(scheme: QuantScheme, target: Target) -> dict[str, tuple[bool, ...]]:
    """What a space gains, or has in place of its own."""
    if not scheme.is_packed:
        return {}
    return {
        "swap": (False, True),
        "late_scales": (False, True)[: 1 + (scheme in INT4_SCHEMES)],
        "overlap": (False, True)[: 1 + (target.chip.matrix == "wgmma")],
    }


def is_promising(tile: PackedTile, scheme: QuantScheme, target: Target) -> bool:
    weights, threads = tile.block_n * tile.block_k, tile.num_warps * target.chip.wave
    staged = (2 * tile.block_m * tile.block_k + weights // 2) * max(tile.num_stages - 1, 1)
    if tile.late_scales and (tile.block_m > 64 or tile.block_k > _MAX_SPANS * _group(scheme)):
        return False
    return (
        8 <= weights // threads <= _MAX_WEIGHTS_PER_THREAD
        and staged + 2 * weights * (not tile.swap) <= target.chip.shared_bytes
        and (not tile.overlap or uses_wgmma(tile, target))
        and (tile.swap or (target.vendor == "amd" and tile.block_m >= 32))
    )


def unpack_instructions(
    scheme: QuantScheme, dtype: str, late_scales: bool, target: Target
) -> float:
    """For each weight, as counted in compiled main loops."""
    if not isinstance(scheme, PackedScheme):
        return 4 * scheme.is_widened
    if late_scales:
        return 1
    if scheme.order(target) == "bytes":
        return 0.75
    if target.vendor == "nvidia" and dtype == "bf16":
        return 1.25 if scheme.codes == "int4" else 2
    is_paired = target.vendor == "nvidia" or (dtype == "fp16" and not is_rdna(target))
    return (2 if is_paired else 4) + (scheme.codes == "e2m1") / 2


def _group(scheme: QuantScheme) -> int:
    return getattr(scheme, "group", None) or 2**31
