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
from tuner.integrations.engines.fallback import set_problem
from tuner.integrations.engines.incumbent import current_target, replaces
from tuner.integrations.vllm import ENGINE
from tuner.integrations.vllm.projection import declare_projection
from tuner.kernels.gemm.api import linear
from tuner.kernels.quant.scheme import BLOCK, require_native_fp8
from tuner.kernels.runtime.tensors import dtype_name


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


def _ours(theirs: Any, activation_quant_key: Any, weight_quant_key: Any, *_: Any, **__: Any) -> Any:
    try:
        if envs.VLLM_BATCH_INVARIANT:
            raise BadInput("tuner's kernel has no batch invariance")
        in_blocks = activation_quant_key.scale.group_shape.is_per_group()
        if in_blocks and (block := tuple(weight_quant_key.scale.group_shape)) != (BLOCK, BLOCK):
            raise BadInput(f"tuner's kernel has no fp8 in blocks of {list(block)}")
        if replaces(ENGINE, "linear", theirs and type(theirs).__name__):
            return TunerFp8Kernel(theirs, in_blocks)
    except Exception as error:
        _warn(error)
    return None


def _warn(error: Exception) -> None:
    client.warn_once(f"some fp8 linear layers stay on vLLM's kernels: {summary(error)}")


class TunerFp8Kernel:
    """It hands a layer to vLLM's kernel if the loaded weights turn out not to suit tuner's."""

    def __init__(self, theirs: Any, in_blocks: bool) -> None:
        self._theirs, self._in_blocks, self.serves = theirs, in_blocks, False

    def __getattr__(self, name: str) -> Any:
        """Some models ask the kernel for its config."""
        return getattr(vars(self).get("_theirs"), name)

    def input_quant_key(self) -> None:
        """No layer before this one is to quantize for it."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self._scale = "weight_scale"
        if getattr(layer, "weight_scale_inv", None) is not None:
            self._scale = "weight_scale_inv"
        try:
            self._adopt(layer)
        except BadInput as error:
            if self._theirs is None:
                raise
            set_problem(layer, summary(error))
            _warn(error)
            self._theirs.process_weights_after_loading(layer)
        else:
            self.serves = True
            declare_projection(layer, lambda: self._arguments(layer))

    def _adopt(self, layer: Any) -> None:
        from vllm.model_executor.layers.quantization.utils import fp8_utils

        scales = getattr(layer, self._scale)
        if getattr(layer, "is_bmm", False) or layer.weight.ndim != 2:
            raise BadInput("the model multiplies their weights itself")
        if getattr(layer, "input_scale_ub", None) is not None:
            raise BadInput("tuner's kernel puts no bound on the activations' scales")
        if scales.dtype != torch.float32:
            raise BadInput(f"tuner's kernel has no {dtype_name(scales.dtype)} scales for fp8")
        if self._in_blocks:  # which are left to the kernel to convert and pad, on ROCm
            weight, scales = fp8_utils.process_fp8_weight_block_strategy(layer.weight, scales)
            layer.weight = Parameter(weight.data, requires_grad=False)
            setattr(layer, self._scale, Parameter(scales.data, requires_grad=False))
        require_native_fp8(dtype_name(layer.weight.dtype), current_target())

    def _arguments(self, layer: Any) -> dict[str, Any]:
        w_scale = getattr(layer, self._scale)
        if self._in_blocks:
            return {"w": layer.weight, "w_scale": w_scale}
        x_scale = getattr(layer, "input_scale", None)
        return {"w": layer.weight.t(), "w_scale": w_scale, "x_scale": x_scale}

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        if self.serves:
            return linear(x, bias=bias, **self._arguments(layer))
        return self._theirs.apply_weights(layer, x, bias)
