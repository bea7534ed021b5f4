"""The requests that both engines serve, cut to the engines' limits."""

import random
from typing import NamedTuple


class Limits(NamedTuple):
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    vocab_size: int


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


class Workload(NamedTuple):
    """All its requests arrive at once."""

    name: str
    seqs: int
    prompt_tokens: int
    new_tokens: int
    is_ragged: bool = False  # lengths go from an eighth of these up, and there are twice as many

    def requests(self, limits: Limits, round_: int) -> list[Request]:
        """Each round has the same lengths and other tokens, so that no prefix is cached."""
        new = min(self.new_tokens, max(limits.max_model_len // 8, 2))
        prompt = min(self.prompt_tokens, limits.max_model_len - new)
        count = min(self.seqs, limits.max_num_seqs) * (2 if self.is_ragged else 1)
        lengths, tokens = random.Random(self.name), random.Random(f"{self.name} {round_}")

        def length(most: int, least: int) -> int:
            return max(round(most * 8 ** -lengths.random()), least) if self.is_ragged else most

        return [
            Request(_prompt(length(prompt, 1), limits, tokens), length(new, 2))
            for _ in range(count)
        ]


WORKLOADS = (
    Workload("prefill", 1, 4096, 8),
    Workload("decode", 1, 512, 128),
    Workload("batch", 64, 256, 128),
    Workload("mixed", 64, 2048, 128, is_ragged=True),
)
_PROBE_LENGTHS, _PROBE_STEPS = (3, 19, 70, 130, 333, 700), 8


def probes(limits: Limits) -> list[Request]:
    """For the logits. Shortest first and all in one step, so that no backend reorders the rows."""
    new, tokens = min(_PROBE_STEPS, max(limits.max_model_len // 8, 2)), random.Random(0)
    lengths = _PROBE_LENGTHS[: min(limits.max_num_seqs, limits.max_num_batched_tokens)]
    longest = min(limits.max_model_len - new, limits.max_num_batched_tokens // len(lengths))
    return [Request(_prompt(min(length, longest), limits, tokens), new) for length in lengths]


def _prompt(length: int, limits: Limits, source: random.Random) -> list[int]:
    """Special tokens lie at the ends of a vocabulary."""
    return source.choices(range(limits.vocab_size // 4, limits.vocab_size // 2 + 1), k=length)
