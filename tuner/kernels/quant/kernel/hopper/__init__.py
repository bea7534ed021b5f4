"""The pipeline and main loop of Hopper's warp-specialized kernels for 4-bit weights, in Gluon.

With few tokens the portable loop is bound by instruction issue, and over half of its instructions
copy or compute addresses. Here a producer does that, mostly by TMA, and consumers only widen and
multiply. Tokens are the wgmma's second operand, so a tile is as low as its own tokens allow.

A kernel's `C` has BLOCK_M, BLOCK_N, BLOCK_K and the other fields of `tile_constants`, and EVEN_K.
"""

from itertools import accumulate
from typing import Any

from triton.experimental.gluon import language as gl

from tuner.core.dtypes import DTYPES
from tuner.core.target import Target
from tuner.kernels.quant.arguments import require_hopper_operands
from tuner.kernels.quant.kernel.packed import packed_constants
from tuner.kernels.quant.packing import SLAB, Packing
from tuner.kernels.quant.specialized import LINE_ROWS, SpecializedTile, words_per_step
from tuner.kernels.quant.tiles import PackedTile
from tuner.kernels.runtime.hopper import swizzled
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import Descriptor, Operand, Pointer, Unfit


def tile_constants(tile: SpecializedTile, packing: Packing, target: Target) -> dict[str, Any]:
    return {
        "DEPENDENT": target.has_dependent_launch,
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.block_k,
        "NUM_STAGES": tile.num_stages,
        "CONSUMER_WARPS": tile.num_warps,
        "PRODUCER_WARPS": tile.producer_warps,
        "WORKER_REGISTERS": tile.worker_registers,
        "PACKED": packed_constants(packing, PackedTile(*tile), target),
    }


def slots_and_options(
    tile: SpecializedTile, packing: Packing, x: Operand, target: Target
) -> tuple[int, dict[str, Any]]:
    """How many programs the chip runs at once, and the launch options under which it does."""
    require_hopper_operands(packing, x, target)
    shared_bytes = tile.shared_bytes(packing.scheme, packing.scales, packing.has_zeros)
    if not (resident := tile.resident(shared_bytes, target)):
        raise Unfit(f"with {packing.scales} scales, these stages overflow shared memory")
    options = launch_options(target, tile.num_warps) | {"maxnreg": tile.max_registers(resident)}
    return resident * target.units, options


def weight_arguments(
    name: str, w: Operand, packing: Packing, tile: SpecializedTile, parts: int = 1
) -> dict[str, Any]:
    """The matrices' headers, and descriptors of their sections.

    A matrix may be in two `parts`, gate rows and then up rows, of which a tile takes equal runs.
    """
    if not w.aligned:
        raise Unfit(f"tensor descriptors need {name} aligned to 16 bytes")
    matrices, rows, run = w.span // packing.words, packing.rows // parts, tile.block_n // parts
    _, *ends = starts = [size // 4 for size in accumulate(packing.sizes)]
    line = 4 * LINE_ROWS
    words = Descriptor(
        Pointer(name, starts[0]),
        (matrices, packing.slabs, parts, rows // LINE_ROWS, line),
        (packing.words, 4 * packing.rows, 4 * rows, line, 1),
        (1, tile.block_k // SLAB, parts, run // LINE_ROWS, line),
        swizzled(32, 5),
    )

    def by_groups(section: int, bits: int) -> Descriptor:
        return Descriptor(
            Pointer(name, starts[section]),
            (matrices, (ends[section] - starts[section]) // packing.rows, parts, rows),
            (packing.words, packing.rows, rows, 1),
            (1, words_per_step(packing.scheme, bits, tile.block_k), parts, run),
            gl.NVMMASharedLayout(0, 32, rank=4),
        )

    return {
        name: Pointer(name),
        f"{name}_words": words,
        f"{name}_scales": by_groups(1, DTYPES[packing.scales].bits),
        f"{name}_zeros": by_groups(2, 8) if packing.has_zeros else None,
    }
