"""wgmma in PTX, for any width that is a multiple of 16.

Triton's shapes are powers of two. Multiplied as 128 + 16, a width of 144 takes as long as 160,
since each instruction reads all of its first operand. So an accumulator is a tuple of subtiles.

Operands are rows of 128 bytes, swizzled as TMA writes them. Gluon does not tell a buffer's
address, so they are given as offsets into shared memory, where Triton puts the largest first.
"""
# mypy: disable-error-code="assignment"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.compat.triton import IS_KNOWN
from tuner.kernels.runtime.plan import Unfit

MMA_M, SUBTILE_N, MAX_N = gl.constexpr(64), gl.constexpr(16), gl.constexpr(256)
_REGISTERS = gl.constexpr(8)  # of a thread, for one subtile


def require_known_triton() -> None:
    if not IS_KNOWN:
        raise Unfit("this config relies on where Triton 3.6 to 3.9 place its buffers")


@gluon.constexpr_function
def mma_layout(width, warps=4):
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, width, 16])


@gluon.constexpr_function
def _assembly(subtiles, dtype, tied, pending, has_flag):
    """Its operands are the results, the two offsets and any flag with a copy for each register, and
    any that are `tied` to the results. Those are added to only if the product is left `pending`,
    and the flag is not zero.
    """
    count = subtiles * _REGISTERS.value
    kind, depth = {"bf16": ("bf16", 16), "fp16": ("f16", 16), "fp8e4nv": ("e4m3", 32)}[dtype.name]
    shape = f"m64n{subtiles * SUBTILE_N.value}k{depth}.f32.{kind}.{kind}"
    results = ", ".join(f"${index}" for index in range(count))
    lines = [".reg .b32 at, high; .reg .b64 a, b;", "mov.b32 high, 0x40000040;"]  # the swizzle
    for name, offset in (("a", count), ("b", count + _REGISTERS.value)):
        lines.append(f"mov.u32 at, global_smem; add.u32 at, at, ${offset};")
        lines.append(f"bfe.u32 at, at, 4, 14; mov.b64 {name}, {{at, high}};")
    # An offset is never negative, but ptxas cannot tell, so it leaves tied sums in their registers.
    lines.append(f".reg .pred never; setp.lt.s32 never, ${count}, 0; wgmma.fence.sync.aligned;")
    first = "1" if pending else "never" if tied else "0"
    if has_flag:
        lines.append(f".reg .pred adds; setp.ne.s32 adds, ${count + 2 * _REGISTERS.value}, 0;")
        first = "adds"
    for index in range(4):
        flags = f"{1 if index else first}, 1, 1" + ", 0, 0" * (depth == 16)
        lines.append(f"wgmma.mma_async.sync.aligned.{shape} {{{results}}}, a, b, {flags};")
        lines.append("add.s64 a, a, 2; add.s64 b, b, 2;")
    lines.append(f"wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned {pending};")
    return "{\n" + "\n".join(lines) + "\n}"


@gluon.constexpr_function
def _constraints(subtiles, scalars, tied):
    count = subtiles * _REGISTERS.value
    inputs = ["r"] * scalars * _REGISTERS.value + [str(index) for index in range(count * tied)]
    return ",".join(["=f"] * count + inputs)


@gluon.jit
def warpgroup_index():
    """The shuffle shows ptxas that it is uniform."""
    return gl.inline_asm_elementwise(
        "{ .reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 7; shfl.sync.idx.b32 $0, t, 0, 31, -1; }",
        "=r", [], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def _subtile_of_zeros(dtype: gl.constexpr):
    """Each warpgroup has MMA_M rows of it."""
    WARPS: gl.constexpr = gl.num_warps()
    return gl.zeros((16 * WARPS, SUBTILE_N), dtype, mma_layout(SUBTILE_N, WARPS))


@gluon.jit
def zeros(WIDTH: gl.constexpr):
    return (_subtile_of_zeros(gl.float32),) * (WIDTH // SUBTILE_N)


@gluon.jit
def _issue(scalars, sums, COUNT: gl.constexpr, dtype: gl.constexpr, PENDING: gl.constexpr):
    copies = ()
    for index in gl.static_range(len(scalars)):
        copies += (_subtile_of_zeros(gl.int32) + scalars[index],)
    return gl.inline_asm_elementwise(
        _assembly(COUNT, dtype, len(sums) > 0, PENDING, len(scalars) > 2),
        _constraints(COUNT, len(scalars), len(sums) > 0),
        copies + sums, (gl.float32,) * COUNT, False, _REGISTERS,
    )  # fmt: skip


@gluon.jit
def product(a, b, spent, WIDTH: gl.constexpr, dtype: gl.constexpr):
    """Of 64 rows at the offset `a` and WIDTH rows at `b`.

    `spent` is empty, or an earlier product to overwrite. Otherwise ptxas would start this one
    while that one is still being read, and spill.
    """
    return _issue((a, b), spent, WIDTH // SUBTILE_N, dtype, 0)


@gluon.jit
def accumulate(a, b, sums, dtype: gl.constexpr, adds=None):
    """Starts to add that product, and waits for the one before. Only `settled` may be read.

    Where `adds` is zero, the product replaces the sums.
    """
    return _issue((a, b) if adds is None else (a, b, adds), sums, len(sums), dtype, 1)


@gluon.jit
def settled(sums):
    return gl.inline_asm_elementwise(
        "wgmma.wait_group.sync.aligned 0;", _constraints(len(sums), 0, True), sums,
        (gl.float32,) * len(sums), False, _REGISTERS,
    )  # fmt: skip
