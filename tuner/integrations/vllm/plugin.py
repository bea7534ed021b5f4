"""What the plugin changes in vLLM, and when.

Each change waits until vLLM imports the module that it is for, so the plugin imports no part of
vLLM early. One that fails, as after a change in vLLM, costs a warning and leaves the others be.
"""

import os
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from pathlib import Path
from typing import Any

from tuner import client
from tuner.client.pinning import pin_snapshot
from tuner.core.errors import BadInput, quoted
from tuner.integrations.startup.hook import when_imported
from tuner.integrations.vllm import VARIABLE

CONFIGS, KERNELS, OFF = "configs", "kernels", "off"
REPLACEMENTS = ("attention", "moe", "linear")

_LAYERS = "vllm.model_executor.layers"
# By part: vLLM's module, and the function here that adapts it.
_SEAMS = {
    CONFIGS: {
        "vllm.v1.worker.worker_base": "start:watch_workers",
        "vllm.ray.ray_env": "plugin:pass_on_to_ray",
        f"{_LAYERS}.fused_moe.fused_moe": "configs:serve_functional_moe",
        f"{_LAYERS}.fused_moe.experts.triton_moe": "configs:serve_modular_moe",
        f"{_LAYERS}.quantization.utils.fp8_utils": "configs:serve_block_gemm",
    },
    "attention": {
        "vllm.v1.attention.selector": "selection:prefer_our_attention",
        "vllm.model_executor.models.vision": "vision:prefer_triton",
        f"{_LAYERS}.attention.mm_encoder_attention": "vision:replace_triton",
    },
    "moe": {
        f"{_LAYERS}.fused_moe.oracle.unquantized": "selection:prefer_our_experts",
        f"{_LAYERS}.fused_moe.oracle.fp8": "selection:prefer_our_fp8_experts",
    },
    "linear": {
        f"{_LAYERS}.linear": "linear:replace_projections",
        f"{_LAYERS}.vocab_parallel_embedding": "linear:replace_heads",
    },
}


def parts_in(text: str) -> frozenset[str]:
    """What a value of TUNER_VLLM asks for. vLLM's own kernels get their configs under any."""
    words = set(text.lower().replace(",", " ").split()) or {CONFIGS}
    if words == {OFF}:
        return frozenset()
    if not words <= {CONFIGS, KERNELS, *REPLACEMENTS}:
        raise BadInput(
            f"{VARIABLE} must be {OFF}, {CONFIGS}, {KERNELS}, "
            f"or some of {','.join(REPLACEMENTS)}, not {quoted(text)}"
        )
    return frozenset({CONFIGS, *(REPLACEMENTS if KERNELS in words else words)})


@cache
def attached() -> frozenset[str]:
    """Put the parts that are asked for in place, once, and name them."""
    if client.current().mode == OFF or not (parts := parts_in(os.environ.get(VARIABLE, ""))):
        return frozenset()
    seams = {module: name for part in parts for module, name in _SEAMS[part].items()}
    when_imported({module: _adapter(name) for module, name in seams.items()})
    return parts


def activate() -> None:
    """For a process of an engine. Those that it starts inherit its snapshot, so all ranks agree."""
    if attached():
        os.environ[VARIABLE] = os.environ.get(VARIABLE, "").strip() or CONFIGS
        if not (pinned := os.environ.get("TUNER_SNAPSHOT")) or not Path(pinned).exists():
            if pinned:  # as on another node
                client.warn_once(f"{pinned} is not here, so this rank has this machine's winners")
            os.environ["TUNER_SNAPSHOT"] = pin_snapshot(client.current().home)
        os.environ["TUNER_MODE"] = "frozen"


def pass_on_to_ray(ray_env: Any) -> None:
    """Ray's workers inherit no environment, and vLLM copies only what it knows."""
    ray_env.DEFAULT_ENV_VAR_PREFIXES.add("TUNER_")


def inject(plugins: Any) -> None:
    """For a program under injection, which may call vLLM's kernels and never make an engine."""
    if not attached():
        return
    load = plugins.load_general_plugins

    @wraps(load)
    def load_with_tuner(*args: Any, **kwargs: Any) -> Any:
        activate()
        return load(*args, **kwargs)

    plugins.load_general_plugins = load_with_tuner


def _adapter(name: str) -> Callable[[Any], None]:
    return partial(_adapt, *name.split(":"))


def _adapt(ours: str, function: str, theirs: Any) -> None:
    adapt = getattr(import_module(f"tuner.integrations.vllm.{ours}"), function)
    before = dict(vars(theirs))
    adapt(theirs)
    for name, stock in before.items():
        if (adapted := vars(theirs)[name]) is not stock:
            _rebind(name, stock, adapted)


def _rebind(name: str, stock: Any, adapted: Any) -> None:
    """In modules that imported it by name before the plugin was loaded."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("vllm.") and getattr(module, "__dict__", {}).get(name) is stock:
            setattr(module, name, adapted)
