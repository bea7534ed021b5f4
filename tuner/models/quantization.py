"""Which of a checkpoint's modules are quantized, and how."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tuner.kernels.fp8.scheme import BLOCK, QUANT
from tuner.models.section import Section

_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude")
_INTEGER_METHODS = ("awq", "gptq", "awq_marlin", "gptq_marlin", "auto-round", "moe_wna16")


@dataclass(frozen=True)
class Quantization:
    scheme: str = "none"  # a value of the field `quant`, or the name of what tuner lacks
    skipped: tuple[str, ...] = ()

    @property
    def is_covered(self) -> bool:
        return self.scheme in QUANT.words

    def applies_to(self, module: str) -> bool:
        """`module` is named as in the checkpoint, below the prefix that differs between models."""
        return self.scheme != "none" and not any(_names(entry, module) for entry in self.skipped)


def read_quantization(config: Section | None) -> Quantization:
    if config is None:
        return Quantization()
    entries = (str(entry) for name in _SKIP_LISTS for entry in config.items(name))
    return Quantization(_scheme(config), tuple(entries))


def _scheme(config: Section) -> str:
    method = config.word("quant_method", "an unnamed scheme")
    if method == "fp8":
        block = config.items("weight_block_size")
        return _blocked(block) if block else "fp8_tensor"
    if method == "fbgemm_fp8":
        return "fp8_channel"
    if method == "modelopt":
        algorithm = config.word("quant_algo", method)
        known = {"fp8": "fp8_tensor", "fp8_per_channel_per_token": "fp8_channel"}
        return known.get(algorithm, algorithm)
    if method == "compressed-tensors" and (groups := config.section("config_groups")):
        return " and ".join(sorted({_compressed(group) for group in groups.sections()})) or method
    if method in _INTEGER_METHODS:
        return f"int{config.size('bits', 4)} ({method})"
    return method


def _compressed(group: Section) -> str:
    if (weights := group.section("weights")) is None:
        return "none"
    kind = f"{weights.word('type', 'int').replace('float', 'fp')}{weights.size('num_bits', 8)}"
    if kind != "fp8":
        return f"{kind} (compressed-tensors)"
    if group.section("input_activations") is None:
        return "fp8 with 16-bit activations"
    strategy = weights.word("strategy", "tensor")
    if strategy == "block":
        return _blocked(weights.items("block_structure"))
    return f"fp8_{strategy}"


def _blocked(block: list[object]) -> str:
    return "fp8_block" if block == [BLOCK, BLOCK] else f"fp8 in blocks of {block}"


def _names(entry: str, module: str) -> bool:
    """Whether an entry of a skip list names `module`, or a module that holds it."""
    if entry.startswith("re:"):
        return _matches(entry.removeprefix("re:"), module)
    wanted, parts = entry.split("."), module.split(".")
    # A list names either a module's own name or its path, under a prefix of its own.
    while len(wanted) > 1 and wanted[0] in ("model", "language_model", "transformer"):
        wanted = wanted[1:]
    return any(
        all(map(fnmatchcase, parts[start:], wanted))
        for start in range(len(parts) - len(wanted) + 1)
    )


def _matches(pattern: str, module: str) -> bool:
    prefixes = ("", "model.", "model.language_model.", "language_model.model.")
    try:
        return any(re.match(pattern, prefix + module) for prefix in prefixes)
    except re.error:
        return False
