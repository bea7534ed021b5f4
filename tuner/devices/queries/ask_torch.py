"""torch's list of GPUs."""

import torch

from tuner.devices.torch_probe import identity_of, target_of


def query() -> list[dict[str, str]]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [
        {
            "target": str(target_of(index)),
            "name": torch.cuda.get_device_properties(index).name,
            "identity": identity_of(index),
        }
        for index in range(count)
    ]
