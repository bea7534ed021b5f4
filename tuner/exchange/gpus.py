"""GPU products, for what a target does not tell: their names in engines, and nominal peaks."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str  # as engines spell it in file names
    target: str
    tflops: float  # dense, in 16 bits
    gigabytes_per_second: float


GPUS = (
    Gpu("NVIDIA_A100-SXM4-40GB", "sm_80:108", 312, 1555),
    Gpu("NVIDIA_A100-SXM4-80GB", "sm_80:108", 312, 2039),
    Gpu("NVIDIA_A100_80GB_PCIe", "sm_80:108", 312, 1935),
    Gpu("NVIDIA_L4", "sm_89:58", 121, 300),
    Gpu("NVIDIA_L20", "sm_89:92", 120, 864),
    Gpu("NVIDIA_L40S", "sm_89:142", 362, 864),
    Gpu("NVIDIA_GeForce_RTX_4090", "sm_89:128", 165, 1008),
    Gpu("NVIDIA_H20", "sm_90:78", 148, 4000),
    Gpu("NVIDIA_H100_PCIe", "sm_90:114", 756, 2000),
    Gpu("NVIDIA_H100_80GB_HBM3", "sm_90:132", 989, 3350),
    Gpu("NVIDIA_H200", "sm_90:132", 989, 4800),
    Gpu("NVIDIA_B200", "sm_100:148", 2250, 8000),
    Gpu("AMD_Instinct_MI210", "gfx90a:104", 181, 1638),
    Gpu("AMD_Instinct_MI300A", "gfx942:228", 981, 5300),
    Gpu("AMD_Instinct_MI300X", "gfx942:304", 1307, 5300),
    Gpu("AMD_Instinct_MI325X", "gfx942:304", 1307, 6000),
    Gpu("AMD_Instinct_MI350X", "gfx950:256", 2300, 8000),
    Gpu("AMD_Instinct_MI355X", "gfx950:256", 2500, 8000),
    Gpu("AMD_Radeon_RX7900XTX", "gfx1100:96", 123, 960),
    Gpu("AMD_Radeon_8060S", "gfx1151:40", 59, 256),
    Gpu("AMD_Radeon_R9700", "gfx1201:64", 191, 640),
    Gpu("AMD_Radeon_RX9070XT", "gfx1201:64", 195, 640),
)

# Further names from vLLM's table of PCI ids, for products whose peaks are not listed above.
VLLM_ROCM_NAMES = {
    "gfx942:304": ["AMD_Instinct_MI300X_HF"],
    "gfx942:80": ["AMD_Instinct_MI308X"],
    "gfx1150:16": ["AMD_Radeon_890M"],
}

_ARCHITECTURES = {
    "A100|A800|A30": "sm_80",
    "A10G?|A40|A[456]000|30[6-9]0": "sm_86",
    "L4|L20|L40S?|40[6-9]0|ADA": "sm_89",
    "G?H200|H100|H800|H20|L20Y": "sm_90",
    "G?B200": "sm_100",
    "G?B300": "sm_103",
    "50[6-9]0|BLACKWELL": "sm_120",
    "MI210|MI250X?": "gfx90a",
    "MI30[08][AX]?|MI325X?": "gfx942",
    "MI35[05]X?": "gfx950",
    "(RX|W)?7900(XTX?)?": "gfx1100",
    "890M": "gfx1150",
    "8060S": "gfx1151",
    "R9700|(RX)?9070(XT)?": "gfx1201",
    "CPU": "cpu",
}


def gpus_of(target: str) -> list[Gpu]:
    return [gpu for gpu in GPUS if gpu.target == target]


def architecture_of(name: str) -> str | None:
    words = re.split(r"[^A-Z0-9]+", name.upper())
    for pattern, arch in _ARCHITECTURES.items():
        if any(re.fullmatch(pattern, word) for word in words):
            return arch
    return None
