import triton
import triton.language as tl


@triton.jit(do_not_specialize=["written"])
def gemm(
    x, w, out, stride, depth, written, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, FLAW: tl.constexpr
):
    rows, total = tl.arange(0, ROWS)[:, None], tl.zeros((ROWS, ROWS), tl.float32)
    for first in range(0, depth, BLOCK_K):
        ks = first + tl.arange(0, BLOCK_K)[None, :]
        x_tile = tl.load(x + rows * stride + ks, ks < depth, 0.0)
        total = tl.dot(x_tile, tl.load(w + rows * stride + ks, ks < depth, 0.0).T, total)
    if FLAW == "wild":
        out += tl.full((), 1 << 44, tl.int64)
    if FLAW == "endless":
        while tl.load(x, volatile=True) < 1000.0:
            total += 1.0
    tl.store(out + rows * ROWS + tl.arange(0, ROWS)[None, :], total, rows < written)
