"""amdsmi's own words on each GPU. Which calls exist, and which work, varies with ROCm and card."""

import importlib
import sys
from typing import Any

from tuner.devices.installed import rocm_amdsmi_folder

_CALLS = {
    "asic": "amdsmi_get_gpu_asic_info",
    "address": "amdsmi_get_gpu_device_bdf",
    "kfd": "amdsmi_get_gpu_kfd_info",
    "enumeration": "amdsmi_get_gpu_enumeration_info",
}


def query() -> list[dict[str, Any]]:
    if folder := rocm_amdsmi_folder():
        # ROCm's own wrapper is the one sure to match its library.
        sys.path.insert(0, str(folder))
    amdsmi = importlib.import_module("amdsmi")
    amdsmi.amdsmi_init()
    return [_describe(amdsmi, handle) for handle in amdsmi.amdsmi_get_processor_handles()]


def _describe(amdsmi: Any, handle: Any) -> dict[str, Any]:
    answers = {}
    for topic, call in _CALLS.items():
        try:
            answers[topic] = getattr(amdsmi, call)(handle)
        except Exception:
            continue
    return answers
