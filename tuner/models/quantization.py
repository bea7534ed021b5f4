"""Which of a checkpoint's modules are quantized, and how."""

import fnmatch
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import combinations, dropwhile

from tuner.kernels.quant.scheme import BLOCK, QUANT
from tuner.models.section import Section

_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude")
_INTEGER_METHODS = ("awq", "gptq", "awq_marlin", "gptq_marlin", "auto-round", "moe_wna16")
_PREFIXES = ("model", "language_model", "transformer")
# What other checkpoints call the modules that tuner asks about.
_SYNONYMS = {
    "feed_forward": "mlp",
    "block_sparse_moe": "mlp",
    "vision_tower": "visual",
    "vision_model": "visual",
    "qkv_proj": "q_proj",
    "gate_up_proj": "up_proj",
    "in_proj_qkv": "in_proj_qkvz",
    "in_proj_b": "in_proj_ba",
}


class Quantization:
    """`scheme` is a value of the field `quant`, or the name of what tuner lacks."""

    def __init__(self, scheme: str = "none", skipped: Iterable[str] = ()) -> None:
        self.scheme = scheme
        self._paths: set[str] = set()  # there may be one for every expert of every block
        self._patterns: list[re.Pattern[str]] = []
        for entry in skipped:
            if entry.startswith("re:"):
                with suppress(re.error, OverflowError, RecursionError):
                    self._patterns.append(re.compile(entry.removeprefix("re:")))
            elif "*" in (path := _path(entry)):
                self._patterns.append(re.compile(fnmatch.translate(f"*.{path}.*")))
                self._patterns.append(re.compile(fnmatch.translate(f"*.{path}")))
            else:
                self._paths.add(path)

    @property
    def is_covered(self) -> bool:
        return self.scheme in QUANT.words

    def applies_to(self, module: str) -> bool:
        """A skip list may name a module, or one that holds it, by any run of its path."""
        parts = module.split(".")
        runs = (".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2))
        paths = [prefix + module for prefix in ("", "model.", "model.language_model.")]
        return (
            self.scheme != "none"
            and self._paths.isdisjoint(runs)
            and not any(pattern.match(path) for pattern in self._patterns for path in paths)
        )


def read_quantization(config: Section | None) -> Quantization:
    if config is None:
        return Quantization()
    entries = (str(entry) for name in _SKIP_LISTS for entry in config.items(name))
    return Quantization(_scheme(config), entries)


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


def _path(entry: str) -> str:
    parts = dropwhile(_PREFIXES.__contains__, entry.split("."))
    return ".".join(_SYNONYMS.get(part, part) for part in parts)
