"""The kernel, and the function that applications call."""

import torch
import triton
import triton.language as tl

import tuner


@triton.jit
def _normalize(x, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):  # noqa: ANN001, ANN202
    row = tl.program_id(0).to(tl.int64) * WIDTH
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + at, at < WIDTH, 0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / WIDTH + 1e-6)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + at, at < WIDTH).to(tl.float32)
        tl.store(out + row + at, values * scale, at < WIDTH)


def choose(x: torch.Tensor) -> tuner.Choice:
    """Answers at once, and reports a shape that has no winner to the daemon."""
    rows, width = x.shape
    return tuner.lookup("rms_norm", rows=rows, width=width, dtype=x.dtype, device=x.device)


def rms_norm(x: torch.Tensor, config: tuner.Config | None = None) -> torch.Tensor:
    x, config = x.contiguous(), config or choose(x).config
    out = torch.empty_like(x)
    _normalize[(len(x),)](x, out, x.shape[1], config["block"], num_warps=config["num_warps"])
    return out
