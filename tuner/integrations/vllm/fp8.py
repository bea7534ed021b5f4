"""`kernels.linear` as the kernel of vLLM's fp8 linears: per tensor, per channel or in blocks.

Every fp8 format gets its kernel from one function, and keeps its own loading.
"""

from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm import envs

from tuner import client
from tuner.core.errors import BadInput, summary
from tuner.integrations.engines.fallback import problem_of, set_problem
from tuner.integrations.engines.incumbent import current_target, replaces
from tuner.integrations.engines.served import Served
from tuner.integrations.vllm import ENGINE, fp8_contest, weight_cache
from tuner.integrations.vllm.fp8_contest import is_in_blocks, scale_name, shares_weights, weights_of
from tuner.integrations.vllm.projection import declare_projection, projection
from tuner.kernels.gemm.api import linear
from tuner.kernels.quant.arguments import require_native_fp8
from tuner.kernels.quant.scheme import BLOCK
from tuner.kernels.runtime.tensors import dtype_name

_BASES = {"FP8ScaledMMLinearKernel", "Fp8BlockScaledMMLinearKernel"}


def serve_linears(kernels: Any) -> None:
    stock = kernels.init_fp8_linear_kernel

    @wraps(stock)
    def init_fp8_linear_kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            theirs = stock(*args, **kwargs)
        except Exception:  # as when vLLM has no kernel for this chip
            if ours := _ours(None, *args, **kwargs):
                return ours
            raise
        return _ours(theirs, *args, **kwargs) or theirs

    kernels.init_fp8_linear_kernel = init_fp8_linear_kernel


def spare_deep_gemm(warmup: Any) -> None:
    """vLLM 0.24 compiles DeepGEMM for every layer in blocks, whichever kernel serves it."""
    if stock := getattr(warmup, "_fp8_linear_may_use_deep_gemm", None):

        def may_use_deep_gemm(layer: Any) -> bool:
            kernel = getattr(getattr(layer, "quant_method", None), "fp8_linear", None)
            return not (isinstance(kernel, TunerFp8Kernel) and kernel.serves) and stock(layer)

        warmup._fp8_linear_may_use_deep_gemm = may_use_deep_gemm


def served(layer: Any) -> Served | str | None:
    """Or why the layer does not run on tuner's kernel. None if it is no fp8 linear."""
    if (kernel := kernel_of(layer)) is None or "linear" not in ENGINE.parts:
        return None
    if isinstance(kernel, TunerFp8Kernel):
        return projection(layer, lambda: weights_of(layer, kernel.in_blocks))
    if problem := problem_of(layer):
        return problem
    if not shares_weights(kernel):
        return f"they use {type(kernel).__name__}, on weights that it has laid out for itself"
    try:
        _check_scheme(kernel.config.activation_quant_key, kernel.config.weight_quant_key)
        _check_layer(layer)
        if kernel.config.out_dtype != layer.params_dtype:
            raise BadInput("their result has another dtype than their input")
        require_native_fp8(dtype_name(layer.weight.dtype), current_target())
    except BadInput as error:
        return summary(error)
    return fp8_contest.served(layer, kernel)


def route(layer: Any) -> str | None:
    """Of a layer that is `served`. None unless it is an fp8 linear that vLLM's kernel loaded."""
    kernel = kernel_of(layer)
    return fp8_contest.route(layer, kernel) if shares_weights(kernel) else None


def kernel_of(layer: Any) -> Any:
    """The one whose layout the weights have."""
    for owner in (layer.quant_method, getattr(layer, "scheme", None)):
        for kernel in getattr(owner, "__dict__", {}).values():
            if isinstance(kernel, TunerFp8Kernel):
                return kernel if kernel.serves else kernel.theirs
            if _BASES.intersection(each.__name__ for each in type(kernel).__mro__):
                return kernel
    return None


def _ours(theirs: Any, activation_quant_key: Any, weight_quant_key: Any, *_: Any, **__: Any) -> Any:
    """None leaves the loading to vLLM's kernel."""
    try:
        _check_scheme(activation_quant_key, weight_quant_key)
        name, is_forced = theirs and type(theirs).__name__, "linear" in ENGINE.forced
        # The cache's clients expect vLLM's layout. A fake's weights are to be quantized anew.
        if theirs and (weight_cache.is_daemon() or name == "FakeFp8LinearKernel"):
            return None
        # DeepGEMM may round the weights again, and is slow to warm up.
        if shares_weights(theirs) and not (is_forced and "deepgemm" in name.lower()):
            if is_forced:
                theirs.input_quant_key = lambda: None
        elif replaces(ENGINE, "linear", name):
            return TunerFp8Kernel(theirs, is_in_blocks(activation_quant_key))
    except Exception as error:
        _warn(error)
    return None


def _check_scheme(activation_quant_key: Any, weight_quant_key: Any) -> None:
    if envs.VLLM_BATCH_INVARIANT:
        raise BadInput("tuner's kernel has no batch invariance")
    block = tuple(weight_quant_key.scale.group_shape)
    if is_in_blocks(activation_quant_key) and block != (BLOCK, BLOCK):
        raise BadInput(f"tuner's kernel has no fp8 in blocks of {list(block)}")


def _check_layer(layer: Any) -> None:
    if getattr(layer, "is_bmm", False) or layer.weight.ndim != 2:
        raise BadInput("the model multiplies their weights itself")
    if getattr(layer, "input_scale_ub", None) is not None:
        raise BadInput("tuner's kernel puts no bound on the activations' scales")
    if (dtype := getattr(layer, scale_name(layer)).dtype) != torch.float32:
        raise BadInput(f"tuner's kernel has no {dtype_name(dtype)} scales for fp8")


def _warn(error: Exception) -> None:
    client.warn_once(f"some fp8 linear layers stay on vLLM's kernels: {summary(error)}")


class TunerFp8Kernel:
    """It loads the layer in the place of vLLM's kernel, which cannot step in afterwards.

    That one gets the layer if the weights turn out not to suit tuner's, or come from vLLM's weight
    cache, which has laid them out already.
    """

    def __init__(self, theirs: Any, in_blocks: bool) -> None:
        self.theirs, self.in_blocks, self.serves = theirs, in_blocks, theirs is None

    def __getattr__(self, name: str) -> Any:
        """Some models ask the kernel for its config."""
        return getattr(vars(self).get("theirs"), name)

    def input_quant_key(self) -> None:
        """No layer before this one is to quantize for it."""

    def process_weights_after_loading(self, layer: Any) -> None:
        try:
            self._adopt(layer)
        except BadInput as error:
            if self.theirs is None:
                raise
            set_problem(layer, summary(error))
            _warn(error)
            self.theirs.process_weights_after_loading(layer)
        else:
            self.serves = True
            declare_projection(layer, lambda: weights_of(layer, self.in_blocks))

    def _adopt(self, layer: Any) -> None:
        from vllm.model_executor.layers.quantization.utils import fp8_utils

        _check_layer(layer)
        if self.in_blocks:  # which are left to the kernel to convert and pad, on ROCm
            scales = getattr(layer, name := scale_name(layer))
            weight, scales = fp8_utils.process_fp8_weight_block_strategy(layer.weight, scales)
            layer.weight = Parameter(weight.data, requires_grad=False)
            setattr(layer, name, Parameter(scales.data, requires_grad=False))
        require_native_fp8(dtype_name(layer.weight.dtype), current_target())

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        if self.serves:
            return linear(x, bias=bias, **weights_of(layer, self.in_blocks))
        return self.theirs.apply_weights(layer, x, bias)
