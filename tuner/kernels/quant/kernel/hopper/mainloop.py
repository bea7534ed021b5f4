"""The consumers' main loop. A step is widened and multiplied in slices, of 16 registers each."""
# mypy: disable-error-code="assignment"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tuner.kernels.quant.kernel.hopper.layouts import (
    from_accumulator,
    head_of,
    lower_height,
    stored_layout,
    to_operand,
    word_layout,
)
from tuner.kernels.quant.kernel.packed import scale_bits
from tuner.kernels.quant.kernel.unpack import SLAB, boosted_scales, widen
from tuner.kernels.runtime.hopper import advance, advance_by, meet_at, side_by_side
from tuner.kernels.runtime.wgmma import mma_layout


@gluon.constexpr_function
def _as_stored(count, rows, width, warps, halves, shape):
    """`stored_layout` for the same elements in the two-dimensional `shape` of their buffer."""
    layout = stored_layout(count, rows, width, warps, halves)
    bases = [
        [list(divmod((each * rows + row) * width + word, shape[1])) for each, row, word in group]
        for group in (layout.reg_bases, layout.lane_bases, layout.warp_bases)
    ]
    return gl.DistributedLinearLayout(*bases, [], list(shape))


@gluon.jit
def _unstack(values, layout: gl.constexpr):
    """[count, rows, width] as a tuple of [rows, 4]."""
    ROWS: gl.constexpr = values.shape[1]
    WIDTH: gl.constexpr = values.shape[2]
    if values.shape[0] > 1:
        halves = values.reshape(2, values.shape[0] // 2, ROWS, WIDTH).permute(1, 2, 3, 0).split()
        return _unstack(halves[0], layout) + _unstack(halves[1], layout)
    elif WIDTH == 1:
        by_row: gl.constexpr = gl.SliceLayout(1, layout)
        return (gl.convert_layout(values.reshape(ROWS), by_row, assert_trivial=True)[:, None],)
    else:
        return (gl.convert_layout(values.reshape(ROWS, WIDTH), layout, assert_trivial=True),)


@gluon.jit
def _read(buffer, WIDTH: gl.constexpr, HALVES: gl.constexpr, C: gl.constexpr):
    COUNT: gl.constexpr = buffer.numel // (C.BLOCK_N * WIDTH)
    WARPS: gl.constexpr = gl.num_warps()
    loaded = buffer.load(_as_stored(COUNT, C.BLOCK_N, WIDTH, WARPS, HALVES, buffer.shape))
    values = loaded.to(gl.uint32, bitcast=True).reshape(COUNT, C.BLOCK_N, WIDTH)
    return _unstack(values, word_layout(C.BLOCK_N, WARPS, HALVES))


@gluon.jit
def _fields(words, step, BITS: gl.constexpr, C: gl.constexpr):
    """The bits of each of a step's scales or zero points."""
    GROUPS: gl.constexpr = max(C.BLOCK_K // C.PACKED.GROUP, 1)
    PER_WORD: gl.constexpr = 32 // BITS
    fields = ()
    for group in gl.static_range(GROUPS):
        word = words[group // PER_WORD]
        if GROUPS < PER_WORD:
            word >>= step.to(gl.uint32) * C.BLOCK_K // C.PACKED.GROUP % PER_WORD * BITS
        fields += (word >> group % PER_WORD * BITS & 2**BITS - 1,)
    return fields


@gluon.jit
def _by_group(words, step, dtype: gl.constexpr, C: gl.constexpr):
    """A step's scales and its zero points, from the words of each."""
    if scale_bits(C.PACKED.SCALES) == 8 and dtype == gl.bfloat16:
        scales = ()
        for index in gl.static_range(len(words[0])):
            scales += boosted_scales(words[0][index], C)
    else:
        scales = _fields(words[0], step, scale_bits(C.PACKED.SCALES), C)
    return scales, _fields(words[1], step, 8, C) if C.PACKED.ZEROS else ()


@gluon.jit
def _eight(words, pair, scales, zeros, dtype: gl.constexpr, C: gl.constexpr):
    """Neighbouring weights of each row: one pair from each of a slab's words."""
    evens, odds = widen(words, pair.to(gl.uint32), scales, zeros, dtype, C)
    return gl.join(evens, odds).reshape(words.shape[0], 8)


@gluon.jit
def _widened(words, groups, FIRST: gl.constexpr, dtype: gl.constexpr, C: gl.constexpr):
    """The weights [rows, k] of a slice's slabs, which begin FIRST weights into their step."""
    scales, zeros = groups
    tiles = ()
    for k in gl.static_range(0, len(words) * SLAB, 8):
        pair, scale = gl.to_tensor(k % SLAB // 8), scales[(FIRST + k) // C.PACKED.GROUP]
        zero = zeros[(FIRST + k) // C.PACKED.GROUP] if C.PACKED.ZEROS else None
        tiles += (_eight(words[k // SLAB], pair, scale, zero, dtype, C),)
    return side_by_side(tiles)


@gluon.jit
def _slice_of_words(stages, stage, INDEX: gl.constexpr, HALVES: gl.constexpr, C: gl.constexpr):
    LINES: gl.constexpr = 4 * gl.num_warps()  # four words for each thread
    return _read(stages[1].index(stage).slice(INDEX * LINES, LINES), 4, HALVES, C)


@gluon.jit
def _begin_step(stages, stage, phase, HALVES: gl.constexpr, C: gl.constexpr):
    """Waits for it. Returns its first words, and those of its scales and any zero points."""
    mbarrier.wait(stages[3].index(stage), phase)
    groups = ()
    for kind in gl.static_range(len(stages[2])):
        groups += (_read(stages[2][kind].index(stage), 1, HALVES, C),)
    return _slice_of_words(stages, stage, 0, HALVES, C), groups


@gluon.jit
def _mainloop(pipeline, first_step, end_step, HEIGHT: gl.constexpr, HALVES: gl.constexpr,
              C: gl.constexpr):  # fmt: skip
    """While one warpgroup widens, another multiplies. So no wgmma stays in flight beyond its slice:
    ptxas would set its registers aside for the whole kernel, once for each height.
    """
    stages, stage, phase = pipeline
    WARPS: gl.constexpr = gl.num_warps()
    DEPTH: gl.constexpr = 1024 * WARPS // C.BLOCK_N  # of a slice
    SLICES: gl.constexpr = C.BLOCK_K // DEPTH
    HEAD: gl.constexpr = head_of(HEIGHT)
    accs = (gl.zeros((C.BLOCK_N, HEAD), gl.float32, mma_layout(HEAD, WARPS)),)
    if HEIGHT > HEAD:
        TAIL: gl.constexpr = HEIGHT - HEAD
        accs += (gl.zeros((C.BLOCK_N, TAIL), gl.float32, mma_layout(TAIL, WARPS)),)
    words, groups = _begin_step(stages, stage, phase, HALVES, C)
    for step in range(first_step, end_step):
        following, next_phase = advance(stage, phase, C)
        if step + 1 == end_step:  # so it begins this one again, which costs less than a branch
            following, next_phase = stage, phase
        by_group = _by_group(groups, step, stages[0].dtype, C)
        for index in gl.static_range(SLICES):
            weights = _widened(words, by_group, index * DEPTH, stages[0].dtype, C)
            started = ()
            for part in gl.static_range(len(accs)):
                x = stages[0].index(stage).slice(part * HEAD, accs[part].shape[1])
                x = x.slice(index * DEPTH, DEPTH, dim=1).permute((1, 0))
                operand = to_operand(weights, accs[part].shape[1], HALVES)
                started += (warpgroup_mma(operand, x, accs[part], is_async=True),)
            if index + 1 < SLICES:
                words = _slice_of_words(stages, stage, index + 1, HALVES, C)
            else:
                words, groups = _begin_step(stages, following, next_phase, HALVES, C)
            accs = _wait(started)
        meet_at("bar.arrive", stage, C)
        stage, phase = following, next_phase
    return accs


@gluon.jit
def _wait(accs):
    if len(accs) == 1:
        return (warpgroup_mma_wait(0, deps=[accs[0]]),)
    else:
        head, tail = warpgroup_mma_wait(0, deps=[accs[0], accs[1]])
        return head, tail


@gluon.jit
def _lowest_tile(pipeline, steps, count, EPILOGUE: gl.constexpr, context, HEIGHT: gl.constexpr,
                 HALVES: gl.constexpr, C: gl.constexpr):  # fmt: skip
    LOWER: gl.constexpr = lower_height(HEIGHT, C.BLOCK_M)
    if LOWER > 0 and count <= LOWER:
        _lowest_tile(pipeline, steps, count, EPILOGUE, context, LOWER, HALVES, C)
    else:
        accs, sums = _mainloop(pipeline, steps[0], steps[1], HEIGHT, HALVES, C), ()
        for part in gl.static_range(len(accs)):
            sums += from_accumulator(accs[part])
        EPILOGUE(sums, context, C)


@gluon.jit
def multiply_tile(pipeline, first_step, end_step, count, EPILOGUE: gl.constexpr, context,
                  HALVES: gl.constexpr, C: gl.constexpr):  # fmt: skip
    """Runs the lowest tile that holds `count` tokens. Returns the new stage and phase.

    It ends with `EPILOGUE(sums, context, C)`. The sums are a tuple of [PIECE, rows], and lack the
    matrix's factor and the `shortfall`.
    """
    _lowest_tile(pipeline, (first_step, end_step), count, EPILOGUE, context, C.BLOCK_M, HALVES, C)
    return advance_by(pipeline[1], pipeline[2], end_step - first_step, C)
