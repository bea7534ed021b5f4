"""GPU products, for what a target does not tell: their names in engines, and nominal peaks."""

import re
from collections.abc import Callable, Iterable
from itertools import combinations
from typing import NamedTuple

from tuner.core.errors import BadInput, quoted
from tuner.core.target import Target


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

# Products that only `--target` knows.
_OTHER_NAMES = {
    "sm_86:82": ["NVIDIA_GeForce_RTX_3090"],
    "sm_86:84": ["NVIDIA_A40"],
    "sm_90:132": ["NVIDIA_GH200"],
    "sm_103:148": ["NVIDIA_B300"],
    "sm_120:170": ["NVIDIA_GeForce_RTX_5090"],
    "sm_121:48": ["NVIDIA_GB10"],
    "gfx908:120": ["AMD_Instinct_MI100"],
    "gfx90a:104": ["AMD_Instinct_MI250"],
    "gfx90a:110": ["AMD_Instinct_MI250X"],
    "gfx1100:70": ["AMD_Radeon_PRO_W7800"],
    "gfx1100:80": ["AMD_Radeon_RX7900GRE"],
    "gfx1100:84": ["AMD_Radeon_RX7900XT"],
    "gfx1201:56": ["AMD_Radeon_RX9070"],
}

_ARCHITECTURES = {
    "A100|A800|A30": "sm_80",
    "A10G?|A40|A[456]000|30[6-9]0": "sm_86",
    "L4|L20|L40S?|40[6-9]0|ADA": "sm_89",
    "G?H200|H100|H800|H20|L20Y": "sm_90",
    "G?B200": "sm_100",
    "G?B300": "sm_103",
    "50[6-9]0|BLACKWELL": "sm_120",
    "GB10": "sm_121",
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


def resolve_target(
    text: str, at_hand: Callable[[], Iterable[Target]], *, need_units: bool = True
) -> Target:
    """A target, an architecture or a product: `gfx942:304`, `gfx942` or `mi300x`.

    Where several fit, those `at_hand` decide. If they do not, BadInput lists the choices.
    """
    if (exact := _parsed(text, need_units)) is not None:
        return exact
    products, bare = _products(), _parsed(text, need_units=False)
    spelled = re.sub(r"[\s_-]+", "", text.upper())
    fitting = [t for t, names in products.items() if any(spelled in _spellings(n) for n in names)]
    if len(fitting) == 1:
        return fitting[0]
    arch = bare.arch if bare else None if ":" in text else architecture_of(text)
    if not fitting and arch in (None, "cpu"):
        raise BadInput(
            f"target {quoted(text)} is not ARCH:UNITS, an architecture or a known GPU, "
            "such as gfx942:304, gfx942 or mi300x, or cpu"
        )
    if arch and not need_units:
        return Target.parse(arch, need_units=False)
    here = sorted({t for t in at_hand() if (t in fitting if fitting else t.arch == arch)}, key=str)
    choices = here or fitting or [target for target in products if target.arch == arch]
    if len(choices) == 1 and (here or bare):  # an unlisted product has units of its own
        return choices[0]
    if len(choices) < 2:
        raise BadInput(f"the compute units of {quoted(text)} are not known; give {arch}:UNITS")
    listed = ", ".join(_described(target, products.get(target, [])) for target in choices)
    raise BadInput(f"target {quoted(text)} is ambiguous; choose from {listed}")


def _parsed(text: str, need_units: bool) -> Target | None:
    try:
        return Target.parse(text, need_units=need_units)
    except BadInput:
        return None


def _products() -> dict[Target, list[str]]:
    products: dict[Target, list[str]] = {}
    with_peaks = ((gpu.target, [gpu.name]) for gpu in GPUS)
    for target, names in (*with_peaks, *VLLM_ROCM_NAMES.items(), *_OTHER_NAMES.items()):
        products.setdefault(Target.parse(target), []).extend(names)
    return products


def _spellings(name: str) -> set[str]:
    """Every run of its words that has the model's number: RTX4090 and 4090, but not RTX."""
    words = re.findall(r"RX|[A-Z0-9]+", name.upper())
    model = next(place for place, word in enumerate(words) if not word.isalpha())
    spans = combinations(range(len(words) + 1), 2)
    return {"".join(words[start:end]) for start, end in spans if start <= model < end}


def _described(target: Target, names: list[str]) -> str:
    short = (re.sub("^(NVIDIA|AMD)_(Instinct_|Radeon_|GeForce_)?", "", name) for name in names)
    return f"{target} ({', '.join(short)})" if names else str(target)
