"""`vllm preload` lays weights out in one process for the kernels of another.

Neither is told whether the other runs tuner, so both must keep the layouts of vLLM's own kernels.
"""

import sys

_DAEMON = "vllm.model_executor.model_loader.weight_cache.daemon"


def is_daemon() -> bool:
    return _DAEMON in sys.modules


def is_in_use() -> bool:
    """Whether the model that is being built gives its weights to the cache, or takes them."""
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    return is_daemon() or bool(config and config.load_config.load_format == "ipc_cache")
