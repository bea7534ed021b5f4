"""Lists of modules as checkpoints write them: paths, globs, and regexes after `re:`."""

import fnmatch
import math
import re
import time
from collections.abc import Iterable
from itertools import combinations, dropwhile

import regex  # unlike `re`, it can give up a match

from tuner.core.errors import BadInput, quoted

MAX_MATCH_SECONDS = 20.0  # of CPU, for all the lists of a checkpoint

_MAX_PATTERN_CHARS = 2**18  # of all lists together, with counted repeats written out
_NAME = re.compile(r"\w+")
_ROOTS = ("model", "language_model", "transformer", "backbone", "thinker")
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.", "backbone.")
_MLP_NAMES = ("mlp", "block_sparse_moe", "feed_forward", "ffn")
# Checkpoints keep the names of their own code, which transformers renames as it loads them.
_SYNONYMS = {
    **dict.fromkeys(_MLP_NAMES, "mlp"),
    **dict.fromkeys(("vision_tower", "vision_model"), "visual"),
    **dict.fromkeys(("FusedMoE", "RoutedExperts"), "experts"),
    "attn": "self_attn",
    "shared_expert": "shared_experts",
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
}


class Budget:
    """Bounds the work that a checkpoint's patterns can cause."""

    def __init__(self) -> None:
        self._chars, self._seconds = _MAX_PATTERN_CHARS, MAX_MATCH_SECONDS

    def compile(self, pattern: str) -> regex.Pattern[str]:
        counts = re.findall(r"\{\s*(\d+)", pattern)  # `regex` unrolls these, nested ones too
        self._chars -= len(pattern) * math.prod(max(int(count[:9]), 1) for count in counts[:64])
        if self._chars < 0 or len(counts) > 64:
            raise BadInput("the patterns in its quantization config are too large")
        try:
            return regex.compile(pattern)
        except (regex.error, OverflowError, RecursionError, ValueError) as error:
            raise BadInput(f"{quoted(pattern)} is no regular expression: {error}") from None

    def match(self, patterns: Iterable[regex.Pattern[str]], texts: Iterable[str]) -> bool:
        deadline = time.thread_time() + self._seconds
        try:
            for text in texts:
                if (left := deadline - time.thread_time()) <= 0:
                    raise TimeoutError
                if any(pattern.match(text, timeout=left) for pattern in patterns):
                    return True
            return False
        except (TimeoutError, MemoryError):
            raise BadInput("the patterns in its quantization config take too long") from None
        finally:
            self._seconds = deadline - time.thread_time()


class ModuleList:
    """An entry stands for a module and all inside it. One without a root may start anywhere."""

    def __init__(self, entries: Iterable[str], budget: Budget) -> None:
        self._budget = budget
        self._paths: set[str] = set()  # there may be one for every expert of every block
        self._globs: list[regex.Pattern[str]] = []
        self._regexes: list[regex.Pattern[str]] = []
        for entry in dict.fromkeys(entries):
            if entry.startswith("re:"):
                self._regexes.append(budget.compile(entry.removeprefix("re:")))
                continue
            is_rooted = entry.partition(".")[0] in _ROOTS
            path = ("^." if is_rooted else "") + ".".join(_canonical(entry))
            if set(path).isdisjoint("*?["):
                self._paths.add(path.removesuffix("."))
            else:
                glob = fnmatch.translate(f"{path}.*" if is_rooted else f"*.{path}.*")
                self._globs.append(budget.compile(glob))

    def __contains__(self, path: str) -> bool:
        parts = ["^", *_canonical(path)]
        runs = (".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2))
        if self._paths and not self._paths.isdisjoint(runs):
            return True
        if self._globs and self._budget.match(self._globs, [".".join(parts) + "."]):
            return True
        return bool(self._regexes) and self._budget.match(self._regexes, _spellings(path))


def _canonical(path: str) -> list[str]:
    renamed = _NAME.sub(lambda name: _SYNONYMS.get(name[0], name[0]), path.removesuffix(".linear"))
    return list(dropwhile(_ROOTS.__contains__, renamed.split(".")))


def _spellings(path: str) -> set[str]:
    """What a checkpoint may call the module. A regex cannot be translated, so it meets them all."""
    bare = ".".join(dropwhile(_ROOTS.__contains__, path.split(".")))
    is_moe = re.search(r"\.mlp\.(experts|shared_experts?)\.", bare)
    names = [bare.replace(".mlp.", f".{name}.") for name in _MLP_NAMES] if is_moe else [bare]
    return {path, *(prefix + name for prefix in _PREFIXES for name in names)}
