"""Shapes of `linear`, and a check of one config on one of them."""

import torch

from support.kernels import DEVICE
from tuner import kernels
from tuner.kernels.gemm.tunable import TUNABLE
from tuner.worker.verify import Gate, Poison


def shape_of(m, n, k, quant="none", dtype="bf16"):
    return TUNABLE.shape({"m": m, "n": n, "k": k, "dtype": dtype, "quant": quant})


def assert_right(shape, config, has_bias=True):
    """With NaN in the output and in scratch memory, and scales that differ from block to block."""
    inputs = TUNABLE.inputs(shape, DEVICE)
    if has_bias:
        inputs["bias"] = torch.randn(shape["n"], device=DEVICE).to(inputs["x"].dtype)
    if "w_scale" in inputs:
        inputs["w_scale"] = inputs["w_scale"] * (0.5 + torch.rand_like(inputs["w_scale"]))
    with Poison():
        actual = kernels.linear(**inputs, config=config)
    Gate(TUNABLE.reference(inputs), TUNABLE.tolerance(shape)).check(actual, f"{shape} {config}")
