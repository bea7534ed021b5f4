"""Device functions that every kernel uses, so that it is right on each backend."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def await_previous_kernel(DEPENDENT: tl.constexpr):
    """A kernel's first statement. It was started early, and may touch no memory until this."""
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def dot(a, b, accumulator):
    """accumulator + a @ b in float32. Float32 operands keep all their bits."""
    if INTERPRETED:  # whose bf16 arithmetic is silently wrong
        return tl.dot(a.to(tl.float32), b.to(tl.float32), accumulator, input_precision="ieee")
    elif a.dtype == tl.float32:
        return tl.dot(a, b, accumulator, input_precision="ieee")
    else:
        return tl.dot(a, b, accumulator)


@triton.jit
def narrow(values, dtype: tl.constexpr):
    """Float32 to a 16- or 32-bit `dtype`, rounded to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:  # where the conversion would truncate
        bits = values.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        rounded = tl.where(values == values, rounded, 0x7FC0)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(dtype)


@triton.jit
def arrives_last(counter, expected):
    """Count this program in, after its stores. True in the last of `expected` programs.

    That one sees the others' stores if it loads them with cache_modifier=".cg". The counter is
    left at zero for the next launch.
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == expected - 1
    if last:
        tl.store(counter, 0)
    return last
