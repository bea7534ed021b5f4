"""Gives vLLM's own MoE and block-fp8 kernels their winners.

A config goes in where vLLM chooses one, never at the launch: the MoE's tokens are aligned to its
tile before that. What vLLM asks there does not tell the dtypes apart, so the shape is read one
call further out. Only a winner of that very shape is given; otherwise vLLM's own choice stands.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import wraps
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tuner import client
from tuner.core.errors import BadInput, summary
from tuner.core.fields import Shape
from tuner.core.space import Config
from tuner.integrations.engines.winners import own_winner
from tuner.integrations.vllm.tunables import VLLM_LINEAR, VLLM_MOE, VllmKernel
from tuner.kernels.quant.base import QuantScheme
from tuner.kernels.quant.packing import INT4_GROUPS
from tuner.kernels.quant.scheme import BLOCK, FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, UNQUANTIZED
from tuner.kernels.runtime.tensors import dtype_name

if TYPE_CHECKING:
    from tuner.integrations.engines.served import Contest

Fields = dict[str, Any]

# Experts on vLLM's Triton kernels. In 0.24 the int4 methods call `fused_experts` themselves.
EXPERTS = (
    "TritonExperts", "TritonWNA16Experts", "MoeWNA16Method", "CompressedTensorsWNA16MoEMethod",
)  # fmt: skip
_BLOCK_GEMM = "TritonFp8BlockScaledMMKernel"
_DOWN_WEIGHTS = ("w2_weight", "w2_qweight", "w2_weight_packed")


class _Override(threading.local):
    config: Config | None = None  # the winner for the call that this thread is in
    is_off = False


_override = _Override()


@contextmanager
def as_incumbent(contest: "Contest | None") -> Iterator[None]:
    """No lookups in a race: one would report a miss, and its answer would outlast the tuning."""
    _override.is_off = not (contest and contest.is_settled)
    try:
        yield
    finally:
        _override.is_off = False


def serve_modular_moe(module: Any) -> None:
    classes = module.TritonExperts, module.TritonWNA16Experts

    def fields(given: Mapping[str, Any]) -> Fields | None:
        layer = given["self"]
        # Its subclasses emulate other formats, and LoRA launches with the same config.
        is_plain = type(layer) in classes or hasattr(layer, "contest")
        if not is_plain or layer.moe_config.is_lora_enabled:
            return None
        dtype = given["output"].dtype
        scheme = _scheme_in(layer.quant_config, given["w2"], dtype)
        return _moe_fields(given, given["activation"].value, dtype, scheme)

    module.try_get_optimal_moe_config = _overridable(module.try_get_optimal_moe_config, dict)
    for experts in classes:
        names = list(inspect.signature(experts.apply).parameters)
        experts.apply = _served(experts.apply, names, VLLM_MOE, fields, "w1")


def serve_functional_moe(module: Any) -> None:
    def fields(given: Mapping[str, Any]) -> Fields | None:
        w2, dtype, block = given["w2"], given["hidden_states"].dtype, given.get("block_shape")
        flags = (given.get(name, False) for name in ("per_channel_quant", "use_int4_w4a16"))
        if (scheme := _scheme(w2, dtype, block, *flags)) and scheme.is_packed:
            pairs = given["topk_ids"].numel()
            # That kernel would read the config too, and has other rules for its tiles.
            if module.should_moe_wna16_use_cuda(pairs, given["block_shape"][1], len(w2), 4):
                return None
        return _moe_fields(given, given.get("activation", "silu"), dtype, scheme)

    names = list(inspect.signature(module.fused_experts_impl).parameters)
    module.try_get_optimal_moe_config = _overridable(module.try_get_optimal_moe_config, dict)
    module.fused_experts_impl = _served(module.fused_experts_impl, names, VLLM_MOE, fields, "w1")


def serve_block_gemm(module: Any) -> None:
    multiply = module.w8a8_triton_block_scaled_mm
    parameters = inspect.signature(multiply).parameters

    def fields(given: Mapping[str, Any]) -> Fields | None:
        x, (n, k) = given["A"], given["B"].shape
        if list(given["block_size"]) != [BLOCK, BLOCK] or not _is_fp8(x):
            return None
        dtype = given.get("output_dtype", parameters["output_dtype"].default)
        return {"m": x.numel() // k, "n": n, "k": k, "dtype": dtype}

    module.get_w8a8_block_fp8_configs = _overridable(
        module.get_w8a8_block_fp8_configs, lambda config: {1: dict(config)}
    )
    module.w8a8_triton_block_scaled_mm = _served(
        multiply, list(parameters), VLLM_LINEAR, fields, "B"
    )


def top_k_of(layer: Any) -> int:
    """The router adds the shared experts that vLLM has fused into the layer."""
    return int(layer.top_k + layer.expert_map_manager.num_fused_shared_experts)


def moe_shape(experts: Any, layer: Any, rows: int) -> Shape | None:
    """What a call of this layer will look up."""
    w2 = next(getattr(layer, name) for name in _DOWN_WEIGHTS if hasattr(layer, name))
    given = {"w2": w2, "topk_ids": SimpleNamespace(shape=(rows, top_k_of(layer)))}
    is_method, dtype = experts is layer.quant_method, layer.moe_config.in_dtype
    quant_config = experts.get_fused_moe_quant_config(layer) if is_method else experts.quant_config
    fields = _moe_fields(given, layer.activation.value, dtype, _scheme_in(quant_config, w2, dtype))
    with suppress(BadInput):
        return VLLM_MOE.shape(fields) if fields and not layer.moe_config.is_lora_enabled else None
    return None


def gemm_shape(kernel: Any, layer: Any, rows: int) -> Shape | None:
    """What a call of this projection will look up."""
    if type(kernel).__name__ != _BLOCK_GEMM or list(kernel.weight_group_shape) != [BLOCK, BLOCK]:
        return None
    if layer.weight.ndim != 2:  # the model multiplies it itself
        return None
    n, k = layer.weight.shape
    return VLLM_LINEAR.shape({"m": rows, "n": n, "k": k, "dtype": kernel.config.out_dtype})


def _moe_fields(
    given: Mapping[str, Any], activation: str, dtype: Any, scheme: QuantScheme | None
) -> Fields | None:
    from vllm.model_executor.layers.fused_moe import get_config

    w2, (m, top_k) = given["w2"], given["topk_ids"].shape
    if scheme is None or get_config():  # the program may have a config of its own in force
        return None
    experts, k, n = w2.shape
    n *= 2 if scheme.is_packed else 1
    sizes = {"m": m, "experts": experts, "n": n, "k": k, "top_k": top_k}
    return {**sizes, "dtype": dtype, "quant": scheme.name, "activation": activation}


def _scheme_in(quant_config: Any, w2: Any, dtype: Any) -> QuantScheme | None:
    flags = quant_config.per_act_token_quant, quant_config.use_int4_w4a16
    return _scheme(w2, dtype, quant_config.block_shape, *flags)


def _scheme(w2: Any, dtype: Any, block: Any, by_channel: bool, is_int4: bool) -> QuantScheme | None:
    if is_int4:
        return INT4_GROUPS.get(block[1]) if block else None
    if block is not None:
        return FP8_BLOCK if _is_fp8(w2) and list(block) == [BLOCK, BLOCK] else None
    if _is_fp8(w2):
        return FP8_CHANNEL if by_channel else FP8_TENSOR
    return UNQUANTIZED if w2.dtype == dtype else None


def _is_fp8(tensor: Any) -> bool:
    return tensor.element_size() == 1 and dtype_name(tensor.dtype).startswith("fp8")


def _served(
    stock: Callable[..., Any],
    names: list[str],
    tunable: VllmKernel,
    fields_of: Callable[[Mapping[str, Any]], Fields | None],
    weight: str,
) -> Callable[..., Any]:
    """`stock`, with the winner for its call in force."""
    from vllm import envs

    if envs.VLLM_BATCH_INVARIANT:  # which needs one config for every batch
        return stock

    @wraps(stock)
    def serve(*args: Any, **kwargs: Any) -> Any:
        try:
            given = dict(zip(names, args, strict=False), **kwargs)
            fields = None if _override.is_off else fields_of(given)
            config = own_winner(tunable, fields, given[weight].device) if fields else None
        except Exception as error:
            client.warn_once(f"{tunable.name} keeps vLLM's configs: {summary(error)}")
            config = None
        before, _override.config = _override.config, config
        try:
            return stock(*args, **kwargs)
        finally:
            _override.config = before

    return serve


def _overridable(choose: Callable[..., Any], form: Callable[[Config], Any]) -> Callable[..., Any]:
    """vLLM's `choose`, which gives way to a winner that is in force."""

    @wraps(choose)
    def choose_unless_served(*args: Any, **kwargs: Any) -> Any:
        config = _override.config
        return choose(*args, **kwargs) if config is None else form(config)

    if hasattr(choose, "cache_clear"):
        vars(choose_unless_served)["cache_clear"] = choose.cache_clear
    return choose_unless_served
