"""Keeps vLLM from reusing a graph that torch.compile traced through other kernels."""

import os
from typing import Any

from tuner.integrations.engines.engine import CONFIGS
from tuner.integrations.vllm import ENGINE


def separate_compile_cache(config: Any, **deciding: Any) -> None:
    """vLLM caches torch.compile's work by its config, which so must tell whose kernels run."""
    if not (replaced := sorted(ENGINE.parts - {CONFIGS})):
        return
    if isinstance(config.additional_config, dict):
        # In place: a draft, or a multimodal model's decoder, hashes a shallow copy made at load.
        ours = config.additional_config.setdefault("tuner", {})
        ours.update(parts=replaced, forced=sorted(ENGINE.forced), **deciding)
    else:
        os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"
