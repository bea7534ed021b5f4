"""16-bit and block-fp8 weights on Hopper, in persistent, warp-specialized programs.

One binary may hold tiles of several widths, so that each size of a bucket fills its last wave.
"""
# mypy: disable-error-code="assignment,var-annotated"

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.core.dtypes import DTYPES
from tuner.core.target import Target
from tuner.kernels.gemm.arguments import as_matrix, descriptor_of
from tuner.kernels.gemm.dense_tiles import DenseTile
from tuner.kernels.gemm.kernel.hopper.consumer import consumer_warps
from tuner.kernels.gemm.kernel.hopper.ring import BOX, allocate_stages, producer_warp, ring_bytes
from tuner.kernels.quant.kernel.fp8 import BLOCK
from tuner.kernels.runtime.hopper import swizzled
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import COUNTERS, Call, Launch, Operand, Plan, Pointer, Unfit
from tuner.kernels.runtime.wgmma import MAX_N, MMA_M, SUBTILE_N, require_known_triton


class Constants(NamedTuple):
    DEPENDENT: bool
    BLOCK_M: int
    BLOCK_K: int
    SPLIT_K: int
    NUM_STAGES: int
    CONSUMER_WARPS: int
    REGISTERS: int  # of a consumer's thread
    PRODUCER_REGISTERS: int
    WIDTHS: int  # a bit for each count of subtiles
    RING_BYTES: int  # at most
    PRODUCER_WARPS: int = 1
    BLOCK_N: int = 0  # from `_for_width`, as is the next
    SCALE_N: int = 1  # columns that always share a scale


@gluon.constexpr_function
def _for_width(c, width, has_scales):
    c = Constants(*(gl.constexpr(each).value for each in c))  # Triton 3.6 leaves them wrapped
    stages = c.NUM_STAGES
    while ring_bytes(stages, c.BLOCK_M, width, has_scales) > c.RING_BYTES:
        stages -= 1
    scale_n = min(width & -width, BLOCK.value) if has_scales else 1
    return c._make(map(gl.constexpr, c._replace(BLOCK_N=width, NUM_STAGES=stages, SCALE_N=scale_n)))


@gluon.jit
def _run(x, w, scales, outputs, sizes, C: gl.constexpr):
    stages = allocate_stages(x, len(scales) > 0, C)
    if C.BLOCK_M == MMA_M:
        gl.warp_specialize([
            (consumer_warps, (stages, outputs, sizes, gl.constexpr(0), C)),
            (producer_warp, (stages, x, w, scales, sizes, C)),
        ], [C.PRODUCER_WARPS], [C.PRODUCER_REGISTERS])  # fmt: skip
    else:
        gl.warp_specialize([
            (consumer_warps, (stages, outputs, sizes, gl.constexpr(0), C)),
            (consumer_warps, (stages, outputs, sizes, gl.constexpr(1), C)),
            (producer_warp, (stages, x, w, scales, sizes, C)),
        ], [4, C.PRODUCER_WARPS], [C.REGISTERS, C.PRODUCER_REGISTERS])  # fmt: skip


@gluon.jit(do_not_specialize=["m", "n", "k", "width", "x_scale_k_stride", "w_scale_row_stride"])
def dense_gemm(
    x, w, w_thin, bias, out, x_scale, w_scale, partials, counters, m, n, k, width, bias_stride,
    x_scale_row_stride, x_scale_k_stride, w_scale_row_stride, w_scale_k_stride, C: gl.constexpr,
):  # fmt: skip
    scales = ()
    if w_scale is not None:
        scales += ((x_scale, x_scale_row_stride, x_scale_k_stride),)
        scales += ((w_scale, w_scale_row_stride, w_scale_k_stride),)
    for each in gl.static_range(BOX, MAX_N + 1, SUBTILE_N):
        if C.WIDTHS >> each // SUBTILE_N & 1 and (width is None or width == each):
            _run(
                x, (w, w_thin), scales, (out, (bias, bias_stride), (partials, counters)), (m, n, k),
                _for_width(C, each, len(scales) > 0),
            )  # fmt: skip


def plan_dense(
    call: Call, x_name: str, common: dict[str, Any], tile: DenseTile, target: Target
) -> Plan:
    """`common` has the arguments that all schedules share."""
    require_known_triton()
    if any(each.span >= 2**31 for name, each in call.operands.items() if name.endswith("_scale")):
        raise Unfit("the specialized schedule needs scales within 2**31 elements")
    fitted, consumers = tile.fitted(common, target), tile.block_m // MMA_M.value
    tiles, is_split = fitted.tile_count(common), tile.split_k > 1
    partials = Operand.dense("fp32", tiles, tile.split_k, tile.block_m, fitted.block_n)
    registers, average = _registers(tile)
    staging_bytes = 2 * tile.block_m * 2 * BOX.value  # two boxes of results for each consumer
    own: dict[str, Any] = {
        "width": fitted.block_n if tile.fit_n else None,
        "partials": Pointer("partials") if is_split else None,
        "counters": Pointer(COUNTERS) if is_split else None,
        "C": Constants(
            target.has_dependent_launch,
            tile.block_m,
            tile.block_k,
            tile.split_k,
            tile.num_stages,
            tile.num_warps,
            registers,
            (consumers + 1) * average - consumers * registers,
            WIDTHS=sum(1 << each // SUBTILE_N.value for each in tile.widths),
            RING_BYTES=target.chip.shared_bytes - staging_bytes - 256,  # and the mbarriers
        ),
    }
    for parameter, name, *block in (
        ("x", x_name, MMA_M.value, tile.block_k),
        ("w", "w", BOX.value, tile.block_k),
        ("w_thin", "w", SUBTILE_N.value, tile.block_k),
        ("out", "out", MMA_M.value, BOX.value),
    ):
        matrix = as_matrix(call.operands[name])
        layout = swizzled(DTYPES[matrix.dtype].bits, 2)
        own[parameter] = descriptor_of(name, matrix, *block)._replace(layout=layout)
    arguments = {name: (common | own)[name] for name in dense_gemm.arg_names}
    options = launch_options(target) | {"maxnreg": average}
    launch = Launch(dense_gemm, (min(tiles * tile.split_k, target.units),), arguments, options)
    return Plan([launch], {"partials": partials}, tiles * consumers) if is_split else Plan([launch])


def _registers(tile: DenseTile) -> tuple[int, int]:
    """For a consumer's thread, and on average with the producer's, which must hold a whole wgmma.

    A narrow tile leaves some for the next kernel, so that it can start early.
    """
    return (240, 168) if tile.block_n > 128 or tile.split_k > 1 else (176, 128)
