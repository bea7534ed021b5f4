"""Chooses between vLLM's kernel and tuner's for each layer of a 4-bit checkpoint.

The one copy of the weights has one layout, so this is settled as the layer is built.
"""

from collections.abc import Callable
from copy import copy
from functools import wraps
from typing import Any

import torch
from vllm import envs

from tuner import client
from tuner.core.errors import BadInput, summary
from tuner.core.target import Target
from tuner.integrations.engines.fallback import set_problem
from tuner.integrations.engines.incumbent import replaces
from tuner.integrations.vllm import ENGINE, checkpoints, weight_cache
from tuner.integrations.vllm.checkpoints import Format
from tuner.kernels.gemm import hopper_space as linear_space
from tuner.kernels.moe import hopper_space as moe_space

# vLLM's kernels that tuner's replaces unasked, by a word in their names.
_NOT_RUNNING = ("Emulation", "Marlin") if torch.version.hip else ("Emulation",)
# vLLM's Triton int4 kernels. On an H200, each case took at least 2.5 times as long as our default.
_SLOW_TRITON = (
    "TritonW4A16LinearKernel", "TritonWNA16Experts", "MoeWNA16Method",
    "CompressedTensorsWNA16MoEMethod",
)  # fmt: skip
# By scheme, those that docs/benchmarks.md shows behind tuner's on Hopper.
_BEATEN = {
    "int4": ("MarlinLinearKernel", "MacheteLinearKernel", "MarlinExperts"),
    "mxfp4": ("OAITritonExperts", "OAITritonMxfp4ExpertsMonolithic"),
    "nvfp4": ("MarlinNvFp4LinearKernel", "MarlinExperts"),
}
_HOPPER = Target("sm_90", 132)


def _replaces(part: str, incumbent: str | None, form: Format, n: int, k: int) -> bool:
    """`incumbent` is the class that vLLM would run, or None if it has none."""
    is_running = incumbent and not any(word in incumbent for word in _NOT_RUNNING)
    running = incumbent if is_running else None
    is_beaten = running in _BEATEN.get(form.scheme, ()) and _is_as_measured(part, form, n, k)
    return replaces(
        ENGINE, part, running, beaten_on=[_HOPPER.arch] * is_beaten,
        is_slow_triton=running in _SLOW_TRITON,
    )  # fmt: skip


def _is_as_measured(part: str, form: Format, n: int, k: int) -> bool:
    """On Hopper's own kernels. Zero points may cost a linear more than its lead, unlike experts."""
    shape = {"quant": form.quant, "n": n, "k": k}
    if part == "moe":
        return moe_space.applies(shape, _HOPPER)
    return not form.zeros and linear_space.applies(shape, _HOPPER)


def serve_linears(module: Any) -> None:
    _steer(module, "linear", {"LinearBase", "ParallelLMHead"})


def serve_experts(module: Any) -> None:
    _steer(module, "moe", {"RoutedExperts"})


def _steer(module: Any, part: str, layers: set[str]) -> None:
    for name, read in _READERS.items():
        if (config := vars(module).get(name)) and config.__module__ == module.__name__:
            config.get_quant_method = _steered(config.get_quant_method, read, part, layers)


def _steered(
    stock: Callable[..., Any], read: Callable[..., Format | None], part: str, layers: set[str]
) -> Callable[..., Any]:
    @wraps(stock)
    def get_quant_method(config: Any, layer: Any, prefix: str) -> Any:
        if layers.isdisjoint(each.__name__ for each in type(layer).__mro__):
            return stock(config, layer, prefix)
        try:
            theirs = stock(config, layer, prefix)
        except Exception:  # as when vLLM has no kernel for this chip
            if ours := _ours(part, layer, None, lambda: read(config, layer, prefix)):
                return ours
            raise
        if theirs is None or type(theirs).__name__.startswith("Unquantized"):
            return theirs
        return _ours(part, layer, theirs, lambda: read(config, layer, prefix)) or theirs

    return get_quant_method


def _ours(part: str, layer: Any, theirs: Any, read: Callable[[], Format | None]) -> Any:
    try:
        if (stored := read()) is None:
            return None
        method, incumbent = _method(part, layer, stored), _incumbent(part, layer, theirs)
        if _replaces(part, incumbent, method.format, method.n, method.k):
            return method
        set_problem(layer, f"they use {incumbent}")
    except Exception as error:
        set_problem(layer, summary(error))
        client.warn_once(f"some {part} layers stay on vLLM's kernels: {summary(error)}")
    return None


def _method(part: str, layer: Any, stored: Format) -> Any:
    from tuner.integrations.vllm import packed

    if envs.VLLM_BATCH_INVARIANT:
        raise BadInput("tuner's kernel has no batch invariance")
    if weight_cache.is_in_use():
        raise BadInput("vllm preload shares weights in the layouts of vLLM's kernels")
    if (dtype := _dtype(layer)) not in (torch.bfloat16, torch.float16):
        raise BadInput(f"4-bit weights go with bf16 or fp16 activations, not with {dtype}")
    if part == "moe":
        return packed.moe_method(stored, layer.moe_config)
    k, widths, *_ = _sizes(layer)
    return packed.TunerPackedLinearMethod(stored, sum(widths), k)


def _dtype(layer: Any) -> torch.dtype:
    """An output head has none yet."""
    return getattr(layer, "params_dtype", None) or torch.get_default_dtype()


def _sizes(layer: Any) -> tuple[int, list[int], int, int]:
    """The sizes that `create_weights` is about to get."""
    if hasattr(layer, "embedding_dim"):
        k, n = layer.embedding_dim, layer.num_embeddings_padded
        return k, [n // layer.tp_size], k, n
    k = getattr(layer, "input_size_per_partition", layer.input_size)
    return k, layer.output_partition_sizes, layer.input_size, layer.output_size


def _incumbent(part: str, layer: Any, theirs: Any) -> str | None:
    if theirs is None:
        return None
    if part == "moe":
        return getattr(getattr(theirs, "experts_cls", type(theirs)), "__name__", None)
    if part in ENGINE.forced:
        return type(theirs).__name__
    # A linear's kernel is chosen with its weights, so those are made once without memory.
    scratch = copy(layer)
    vars(scratch)["_parameters"] = {}
    try:
        with torch.device("meta"):
            theirs.create_weights(scratch, *_sizes(layer), _dtype(layer), weight_loader=None)
    except (KeyError, ValueError):  # it has no kernel for this platform, or none for this layer
        return None
    return type(getattr(getattr(layer, "scheme", theirs), "kernel", theirs)).__name__


def _group(size: int | None) -> int | None:
    return None if size in (None, -1) else size


def _read_gptq(config: Any, layer: Any, prefix: str) -> Format | None:
    from vllm.model_executor.layers.quantization.utils import gptq_utils

    if gptq_utils.get_dynamic_override(config, prefix) is False:
        return None
    gptq_utils.override_config(config := copy(config), prefix)
    if config.weight_bits != 4:
        raise BadInput(f"tuner has no {config.weight_bits}-bit integer weights")
    if config.desc_act and _group(config.group_size):
        raise BadInput("tuner has no act-order")
    return checkpoints.gptq(_group(config.group_size))


def _read_awq(config: Any, layer: Any, prefix: str) -> Format:
    if config.weight_bits != 4 or not config.zero_point:
        raise BadInput("tuner has AWQ only in 4 bits with zero points")
    return checkpoints.awq(_group(config.group_size))


def _read_compressed(config: Any, layer: Any, prefix: str) -> Format | None:
    names = [prefix]
    if hasattr(layer, "moe_config"):  # its experts are named as the checkpoint has them, unfused
        parts = (getattr(layer, f"ckpt_{x}_proj_name", f"{x}_proj") for x in ("gate", "up", "down"))
        names = [f"{prefix}.0.{part}" for part in parts if part]
    scheme, *others = (config.get_scheme_dict(layer, name) for name in names)
    if any(other != scheme for other in others):
        raise BadInput("the projections of one expert are quantized differently")
    if not (weights := scheme and scheme.get("weights")):
        return None
    if (weights.type, weights.num_bits) == ("float", 8):
        return None
    if config.transform_config or scheme.get("output_activations"):
        raise BadInput("tuner has no transforms around a projection, or quantized outputs")
    if config._is_nvfp4_format(weights):
        return checkpoints.COMPRESSED_NVFP4
    if config._is_mxfp4(weights):
        return checkpoints.COMPRESSED_MXFP4
    if (weights.type, weights.num_bits, scheme["format"]) != ("int", 4, "pack-quantized"):
        raise BadInput(f"tuner has no {weights.num_bits}-bit {scheme['format']} weights")
    if not config._is_wNa16_group_channel(weights, scheme.get("input_activations")):
        raise BadInput("tuner has int4 only in groups or channels, with 16-bit activations")
    if weights.actorder in ("group", "dynamic"):
        raise BadInput("tuner has no act-order")
    return checkpoints.compressed_int4(_group(weights.group_size), weights.symmetric)


def _read_modelopt(config: Any, layer: Any, prefix: str) -> Format | None:
    is_mixed = hasattr(config, "_resolve_quant_algo")
    algorithm = config._resolve_quant_algo(prefix) if is_mixed else config.quant_method
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        return None
    if (group := (config.nvfp4_config if is_mixed else config).group_size) != 16:
        raise BadInput(f"tuner has nvfp4 only in groups of 16, not {group}")
    return checkpoints.MODELOPT


# By vLLM's class of config. None is for a layer of another kind, and BadInput says why not this.
_READERS: dict[str, Callable[[Any, Any, str], Format | None]] = {
    "AutoGPTQConfig": _read_gptq,
    "AutoAWQConfig": _read_awq,
    "CompressedTensorsConfig": _read_compressed,
    "ModelOptNvFp4Config": _read_modelopt,
    "ModelOptMixedPrecisionConfig": _read_modelopt,
    "GptOssMxfp4Config": lambda *_: checkpoints.GPT_OSS,
}
