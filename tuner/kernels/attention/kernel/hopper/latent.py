"""The two consumers on MLA's cache, whose values are the first columns of its keys.

One warpgroup cannot hold 64 x 512 sums, so both take the same rows, and half of the columns each.
The first computes the probabilities, and hands them to the second through shared memory. A stage
is free again only after P·V, and only 128 keys fit at once: so no block's Q·K is issued early.
"""

# Tuples grow while the kernel compiles.
# mypy: disable-error-code=assignment

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tuner.kernels.attention.kernel.hopper.block import (
    descale_of,
    issue_pv,
    issue_qk,
    mma_layout,
    narrow_probs,
    prepare_rows,
    row_layout,
    softmax,
    sum_in_threads,
    wait_pv,
    zero_acc,
)
from tuner.kernels.attention.kernel.hopper.epilogue import per_row, write_rows
from tuner.kernels.attention.kernel.hopper.queue import (
    ROWS,
    consumer_release,
    consumer_wait,
    swizzled,
    warpgroup_arrive,
)
from tuner.kernels.attention.kernel.softmax import INITIAL_MAX

# The consumers' two mbarriers guard the handover. Both flip once for each block of keys.
_TAKEN, _GIVEN = gl.constexpr(0), gl.constexpr(1)


@gluon.jit
def make_handover(dtype: gl.constexpr, C: gl.constexpr):
    """A block's probabilities, each row's `alpha` and, with the last block, its maximum and sum."""
    probs = gl.allocate_shared_memory(dtype, [ROWS, C.BLOCK_N], swizzled(C.BLOCK_N))
    rows = gl.allocate_shared_memory(gl.float32, [3, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return probs, rows


@gluon.jit
def attend_latent(
    shared, epilogue, scoring, descales, desc, q_stage, kv_count,
    CONSUMER: gl.constexpr, C: gl.constexpr,
):  # fmt: skip
    row_max = gl.full([ROWS], INITIAL_MAX, gl.float32, row_layout(C.BLOCK_N))
    state = zero_acc(shared[1][0][CONSUMER]), row_max, gl.zeros_like(row_max)
    if CONSUMER == 0:
        acc, row_max, row_sum = _lead(shared, scoring, descales, desc, q_stage, kv_count, state, C)
    else:
        acc, row_max, row_sum = _follow(shared, desc, q_stage, kv_count, state)
    v_scale = descale_of(descales[2], desc)
    write_rows(epilogue, desc, (acc,), row_max, row_sum, v_scale, 0, CONSUMER * acc.shape[1], C)


@gluon.jit
def _lead(shared, scoring, descales, desc, q_stage, kv_count, state, C: gl.constexpr):
    q_ring, k_ring, handover, _descriptors, barriers = shared
    acc, row_max, row_sum = state
    masking, slopes = prepare_rows(desc, scoring, descales, C)
    thread_sums = sum_in_threads(gl.zeros([ROWS, C.BLOCK_N], gl.float32, mma_layout(C.BLOCK_N)))
    for block in range(desc.blocks):
        stage = consumer_wait(k_ring, kv_count + block)
        # Else the queries' 36 wgmma descriptors are hoisted out of the loop, and spill.
        slot = gl.inline_asm_elementwise("", "=r,0", [q_stage], gl.int32, False, 1)
        q = [buffers.index(slot) for buffers in q_ring[0]]
        scores = warpgroup_mma_wait(0, deps=[issue_qk(q, k_ring, stage, C)])
        if block == desc.blocks - 1:
            consumer_release(q_ring, q_stage)
        first = desc.first_key + block * C.BLOCK_N
        probs, row_max, alpha = softmax(scores, row_max, first, scoring, masking, slopes, C)
        thread_sums = thread_sums * per_row(alpha, thread_sums) + sum_in_threads(probs)
        p = narrow_probs(probs, handover[0].dtype)

        mbarrier.wait(barriers.index(_TAKEN), (kv_count + block) & 1 ^ 1)
        handover[0].store(p)
        handover[1].index(0).store(alpha)
        if block == desc.blocks - 1:
            row_sum = gl.sum(thread_sums, 1)
            row_sum = gl.convert_layout(row_sum, row_layout(C.BLOCK_N), assert_trivial=True)
            handover[1].index(1).store(row_max)
            handover[1].index(2).store(row_sum)
        fence_async_shared()
        warpgroup_arrive(barriers, _GIVEN)

        acc = wait_pv(issue_pv(p, k_ring[0], stage, (acc * per_row(alpha, acc),)))[0]
        consumer_release(k_ring, stage)
    return acc, row_max, row_sum


@gluon.jit
def _follow(shared, desc, q_stage, kv_count, state):
    q_ring, k_ring, handover, _descriptors, barriers = shared
    acc, row_max, row_sum = state
    consumer_release(q_ring, q_stage)
    for block in range(desc.blocks):
        stage = consumer_wait(k_ring, kv_count + block)
        mbarrier.wait(barriers.index(_GIVEN), (kv_count + block) & 1)
        alpha = handover[1].index(0).load(row_max.type.layout)
        row_max = handover[1].index(1).load(row_max.type.layout)
        row_sum = handover[1].index(2).load(row_max.type.layout)
        values, acc = k_ring[0][1].index(stage), acc * per_row(alpha, acc)
        acc = warpgroup_mma_wait(0, deps=[warpgroup_mma(handover[0], values, acc, is_async=True)])
        warpgroup_arrive(barriers, _TAKEN)
        consumer_release(k_ring, stage)
    return acc, row_max, row_sum
