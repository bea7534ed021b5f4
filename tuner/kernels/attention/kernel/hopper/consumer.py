"""A consumer warpgroup: wgmma and softmax on 64 rows of every tile that the producer sends."""

# Tuples grow while the kernel compiles.
# mypy: disable-error-code=assignment

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma_wait

from tuner.kernels.attention.kernel.hopper.block import (
    descale_of,
    issue_pv,
    issue_qk,
    narrow_probs,
    operand_layout,
    prepare_rows,
    row_layout,
    softmax,
    sum_in_threads,
    wait_pv,
    zero_acc,
)
from tuner.kernels.attention.kernel.hopper.epilogue import clear_records, per_row, write_rows
from tuner.kernels.attention.kernel.hopper.latent import attend_latent
from tuner.kernels.attention.kernel.hopper.queue import (
    ROWS,
    consumer_release,
    consumer_wait,
    read_descriptor,
)
from tuner.kernels.attention.kernel.softmax import INITIAL_MAX
from tuner.kernels.runtime.device import await_previous_kernel


@gluon.jit
def consume(shared, epilogue, scoring, descales, CONSUMER: gl.constexpr, C: gl.constexpr):
    await_previous_kernel(True)
    ROW_GROUPS: gl.constexpr = C.BLOCK_M // ROWS
    if C.MERGE_LAUNCH and CONSUMER < ROW_GROUPS:
        clear_records(epilogue[2], CONSUMER)
    q_ring, descriptors = shared[0], shared[3]
    q_count, kv_count = gl.to_tensor(CONSUMER % ROW_GROUPS), gl.to_tensor(0)
    phase = gl.to_tensor(1 if CONSUMER == 0 else 0)  # a new barrier's phase 1 counts as completed
    q_stage = consumer_wait(q_ring, q_count)
    desc = read_descriptor(descriptors.index(q_stage))
    while desc.blocks > 0:
        blocks, q_len, first_row = desc.blocks, desc.q_len, desc.first_row
        if C.V_IN_K:
            attend_latent(shared, epilogue, scoring, descales, desc, q_stage, kv_count, CONSUMER, C)
        elif CONSUMER == 0 or first_row < q_len * C.GROUP:
            _attend(
                shared, epilogue, scoring, descales, desc, q_stage, kv_count, phase, CONSUMER, C
            )
        else:
            _skip(shared, blocks, q_stage, kv_count, phase, CONSUMER, C)
        kv_count += blocks
        phase ^= (blocks - 1) & 1
        q_count += ROW_GROUPS
        q_stage = consumer_wait(q_ring, q_count)
        desc = read_descriptor(descriptors.index(q_stage))


@gluon.jit
def _attend(
    shared, epilogue, scoring, descales, desc, q_stage, kv_count, phase,
    CONSUMER: gl.constexpr, C: gl.constexpr,
):  # fmt: skip
    """A step issues this block's QK and the previous block's PV, then does this block's softmax.

    Two consumers ping-pong: they issue their wgmmas in turn, so that the softmax of one overlaps
    the wgmmas of the other.
    """
    q_ring, k_ring, v_ring, _descriptors, ping_pong = shared
    blocks, first = desc.blocks, desc.first_key
    masking, slopes = prepare_rows(desc, scoring, descales, C)

    q = [_query_slice(buffers, q_stage, C) for buffers in q_ring[0]]
    if C.Q_IN_REGISTERS:
        consumer_release(q_ring, q_stage)
    k_stage = consumer_wait(k_ring, kv_count)
    scores = warpgroup_mma_wait(0, deps=[issue_qk(q, k_ring, k_stage, C)])
    consumer_release(k_ring, k_stage)
    row_max = gl.full([ROWS], INITIAL_MAX, gl.float32, row_layout(C.BLOCK_N))
    probs, row_max, alpha = softmax(scores, row_max, first, scoring, masking, slopes, C)
    thread_sums = sum_in_threads(probs)
    p = narrow_probs(probs, k_ring[0][0].dtype)
    acc = [zero_acc(buffers) for buffers in v_ring[0]]

    for _block in range(1, blocks):
        first += C.BLOCK_N
        k_stage = consumer_wait(k_ring, kv_count + 1)
        if C.CONSUMERS == 2:
            mbarrier.wait(ping_pong.index(CONSUMER), phase)
            phase ^= 1
        pending_scores = issue_qk(q, k_ring, k_stage, C)
        v_stage = consumer_wait(v_ring, kv_count)
        pending_acc = issue_pv(p, v_ring[0], v_stage, acc)
        if C.CONSUMERS == 2:
            mbarrier.arrive(ping_pong.index(1 - CONSUMER))
        scores = warpgroup_mma_wait(len(acc), deps=[pending_scores])
        consumer_release(k_ring, k_stage)
        probs, row_max, alpha = softmax(scores, row_max, first, scoring, masking, slopes, C)
        thread_sums = thread_sums * per_row(alpha, thread_sums) + sum_in_threads(probs)
        # This passes at once, but it is a branch. Without one, ptxas hoists the next wait
        # ahead of the softmax, and nothing overlaps.
        consumer_wait(v_ring, kv_count)
        acc = wait_pv(pending_acc)
        consumer_release(v_ring, v_stage)
        p = narrow_probs(probs, p.dtype)
        acc = [part * per_row(alpha, part) for part in acc]
        kv_count += 1

    if not C.Q_IN_REGISTERS:
        consumer_release(q_ring, q_stage)
    v_stage = consumer_wait(v_ring, kv_count)
    pending_acc = issue_pv(p, v_ring[0], v_stage, acc)
    row_sum = gl.convert_layout(gl.sum(thread_sums, 1), row_layout(C.BLOCK_N), assert_trivial=True)
    v_scale = descale_of(descales[2], desc)
    acc = wait_pv(pending_acc)
    consumer_release(v_ring, v_stage)
    write_rows(epilogue, desc, acc, row_max, row_sum, v_scale, CONSUMER, 0, C)


@gluon.jit
def _skip(shared, blocks, q_stage, kv_count, phase, CONSUMER: gl.constexpr, C: gl.constexpr):
    """The tile has no rows for this consumer, which only keeps the barriers in step."""
    q_ring, k_ring, v_ring, _descriptors, ping_pong = shared
    consumer_release(q_ring, q_stage)
    consumer_release(k_ring, consumer_wait(k_ring, kv_count))
    for _block in range(1, blocks):
        consumer_release(k_ring, consumer_wait(k_ring, kv_count + 1))
        if C.CONSUMERS == 2:
            mbarrier.wait(ping_pong.index(CONSUMER), phase)
            phase ^= 1
        consumer_release(v_ring, consumer_wait(v_ring, kv_count))
        if C.CONSUMERS == 2:
            mbarrier.arrive(ping_pong.index(1 - CONSUMER))
        kv_count += 1
    consumer_release(v_ring, consumer_wait(v_ring, kv_count))


@gluon.jit
def _query_slice(buffers, stage, C: gl.constexpr):
    if C.Q_IN_REGISTERS:
        return buffers.index(stage).load(operand_layout(C.BLOCK_N))
    else:
        return buffers.index(stage)
