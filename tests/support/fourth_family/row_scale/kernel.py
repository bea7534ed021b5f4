from typing import NamedTuple

import triton
import triton.language as tl

from tuner.kernels.runtime.device import await_previous_kernel, narrow
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import Launch, Plan, Pointer


class Constants(NamedTuple):
    BLOCK_N: int
    DEPENDENT: bool


@triton.jit
def row_scale(x, weight, out, n, shift, C: tl.constexpr):
    await_previous_kernel(C.DEPENDENT)
    offs_n = tl.program_id(1) * C.BLOCK_N + tl.arange(0, C.BLOCK_N)
    offs = tl.program_id(0).to(tl.int64) * n + offs_n
    scaled = tl.load(x + offs, offs_n < n).to(tl.float32) * tl.load(weight + offs_n, offs_n < n)
    tl.store(out + offs, narrow(scaled + shift, out.dtype.element_ty), offs_n < n)


def plan(call, config, target):
    m, n = call.operands["x"].shape
    arguments = {name: Pointer(name) for name in call.operands} | {
        "n": n,
        "shift": float(call.options["shift"]),
        "C": Constants(config["block_n"], target.has_dependent_launch),
    }
    grid = (m, triton.cdiv(n, config["block_n"]))
    return Plan([Launch(row_scale, grid, arguments, launch_options(target))])
