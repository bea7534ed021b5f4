"""All of the doctor's checks, and the facts that a bug report needs."""

import os
import platform
from pathlib import Path
from typing import Any

import tuner
from tuner.core.home import Home
from tuner.core.key import triton_build
from tuner.devices.detection import survey
from tuner.diagnosis import software, state
from tuner.diagnosis.launch import check_launch

# By name, since other variables with these prefixes may hold passwords and tokens.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES", "GPU_ENABLE_WGP_MODE", "HIP_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION", "ROCM_PATH", "ROCR_VISIBLE_DEVICES", "TRITON_INTERPRET",
    "TUNER_BACKENDS", "TUNER_MODE",
)  # fmt: skip


def examine(home: Home) -> dict[str, Any]:
    found = survey()
    one_of_each = {device.target: device for device in reversed(found.devices)}
    findings = [
        *software.check_devices(found),
        *software.check_torch(found),
        *software.check_triton(),
        *software.check_amdsmi(),
        *software.check_overrides(),
        *(finding for device in one_of_each.values() for finding in check_launch(device)),
        *state.check_home(home),
        *state.check_daemon(home),
    ]
    return {
        "ok": all(finding.level != "problem" for finding in findings),
        "versions": {
            "tuner": tuner.__version__,
            "python": platform.python_version(),
            "system": platform.platform(),
            "torch": software.version_of("torch"),
            "triton": triton_build(),
        },
        "devices": [device.to_json() for device in found.devices],
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "findings": [
            finding._replace(found=_anonymous(finding.found))._asdict() for finding in findings
        ],
    }


def _anonymous(text: str) -> str:
    folder = os.path.expanduser("~")  # noqa: PTH111
    return text.replace(f"{folder}/", "~/") if Path(folder).parent != Path(folder) else text
