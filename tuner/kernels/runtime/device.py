"""Device functions that every kernel uses, so that it is right on each backend."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import current_target

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

# The release and the acquire fence of LLVM's AMDGPU memory model at agent scope, by the first
# prefix that fits the architecture. Each XCD of gfx942 and gfx950 has an L2 of its own.
_AMD_FENCES = (
    (("gfx94", "gfx95"), "buffer_wbl2 sc1\ns_waitcnt vmcnt(0)", "buffer_inv sc1"),
    ("gfx9", "s_waitcnt vmcnt(0)", "buffer_wbinvl1_vol"),
    (("gfx10", "gfx11"), "s_waitcnt_vscnt null, 0x0", "buffer_gl1_inv\nbuffer_gl0_inv"),
    ("gfx120", "s_wait_storecnt 0x0", "global_inv scope:SCOPE_DEV"),
    (
        "gfx",
        "global_wb scope:SCOPE_DEV\ns_wait_storecnt 0x0",
        "global_inv scope:SCOPE_DEV\ns_wait_loadcnt 0x0",
    ),
)


@triton.jit
def await_previous_kernel(DEPENDENT: tl.constexpr):
    """A kernel was started early, and may touch no global memory until this."""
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
def remap_xcd(pid, programs, XCDS: tl.constexpr):
    """Permutes the ids below `programs`, so that neighbouring tiles share one XCD's L2."""
    if XCDS == 1:
        return pid
    else:
        xcd = pid % XCDS
        first = xcd * (programs // XCDS) + tl.minimum(xcd, programs % XCDS)
        return tl.where(pid < programs, first + pid // XCDS, pid)


@triton.constexpr_function
def _amd_fence(kind):
    """The assembly of a "release" or an "acquire" fence. Empty unless compiling for AMD."""
    arch = "" if INTERPRETED else str(current_target().arch)
    for prefixes, release, acquire in _AMD_FENCES:
        if arch.startswith(prefixes):
            return release if kind == "release" else acquire
    return ""


@triton.jit
def _fence(ASSEMBLY: tl.constexpr):
    if ASSEMBLY != "":
        tl.inline_asm_elementwise(ASSEMBLY, "=s,~{memory}", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def arrives_last(counter, expected):
    """Count this program in, after its stores. True in the last of `expected` programs.

    That one sees the others' stores if it loads them with cache_modifier=".cg". The counter is
    left at zero for the next launch.

    On AMD every wave fences for itself, in assembly. An acq_rel atomic would order only the wave
    that runs it: other waves may pass the barrier with stores in flight, and on RDNA keep stale
    lines in another CU's L0. And before Triton 3.8, LLVM can drop the wait after its write-back.
    """
    RELEASE: tl.constexpr = _amd_fence("release")
    _fence(RELEASE)
    tl.debug_barrier()
    SEMANTICS: tl.constexpr = "acq_rel" if RELEASE == "" else "relaxed"
    last = tl.atomic_add(counter, 1, sem=SEMANTICS, scope="gpu") == expected - 1
    if last:
        _fence(_amd_fence("acquire"))
        tl.store(counter, 0)
    return last


@triton.jit
def await_wgmma(acc):
    """An empty use of a sum, which makes the compiler wait for the wgmmas that add to it."""
    return tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, True, 1)
