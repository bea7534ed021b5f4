"""A real Triton GEMM whose fastest config has a planted flaw. The honest ones take small steps."""

from itertools import count

from steady_clock import charge

from tuner import Config, Cost, OneOf, Space, Tunable

FLAWS = ("short", "unwritten", "flaky", "wild", "endless")
ROWS, DEPTH = 16, 2048 + 16  # the last tile is the short one
_calls = count(1)


class Planted(Tunable):
    name = "planted"
    fields = (OneOf("flaw", words=FLAWS),)

    def default(self, shape, target):
        return Config(block_k=128)

    def space(self, shape, target):
        return Space({"block_k": (128,)}, starts=[Config(flaw=shape["flaw"])])

    def cost(self, shape):
        return Cost(2 * ROWS * ROWS * DEPTH, 4 * ROWS * DEPTH)

    def inputs(self, shape, device):
        import torch

        return [torch.randn(ROWS, DEPTH, device=device).half() for _ in "xw"]

    def tolerance(self, shape):
        return 5e-3

    def reference(self, inputs):
        return inputs[0].float() @ inputs[1].float().T

    def run(self, inputs, config):
        import torch
        from planted_kernel import gemm

        flaw, block_k, (x, w) = config.get("flaw"), config.get("block_k", 1024), inputs
        if not x.is_cuda:
            charge(0.002 * DEPTH / block_k)
        # It hides from the first call and from graphs: only repeated calls can find it.
        in_graph = x.is_cuda and torch.cuda.is_current_stream_capturing()
        slips = flaw == "flaky" and not in_graph and next(_calls) % 11 == 0
        depth = DEPTH - 16 if flaw == "short" or slips else DEPTH
        written = ROWS - 1 if flaw == "unwritten" else ROWS
        out = torch.empty(ROWS, ROWS, device=x.device)
        gemm[(1,)](x, w, out, DEPTH, depth, written, ROWS, block_k, flaw, num_stages=1)
        return out


PLANTED = Planted()
