"""How a model is served, and the batches that vLLM's scheduler then makes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tuner.core.fields import cdiv

# The largest of vLLM's defaults, so that a plan covers `vllm serve` and `LLM()` on any card.
MAX_NUM_SEQS, MAX_NUM_BATCHED_TOKENS, BLOCK_SIZE = 1024, 16384, 16

_SHORTEST_PROMPT, _SMALLEST_IMAGE = 32, 256
_COMMON_PROMPTS = (512, 2048)
_COMMON_LOADS = (16, 64, 256)
_COMMON_CONTEXT = 4096


class Batch(NamedTuple):
    seqs: int
    q_len: int
    kv_len: int
    q_tokens: int


@dataclass(frozen=True)
class Serving:
    """vLLM's options of the same names, with those that the model decides filled in."""

    tp: int
    expert_parallel: bool
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    dtype: str
    kv_dtype: str

    def token_counts(self) -> list[int]:
        """One for each bucket. Every size that a graph is captured at falls in one of them."""
        return doublings(1, self.max_num_batched_tokens)

    def sequence_counts(self) -> list[int]:
        return doublings(1, self._most_seqs)

    def patch_counts(self) -> list[int]:
        return doublings(_SMALLEST_IMAGE, MAX_NUM_BATCHED_TOKENS)

    def decodes(self, context: int) -> Iterator[Batch]:
        """Graphs are captured with the longest context that is allowed, whatever they replay."""
        for seqs in self.sequence_counts():
            yield Batch(seqs, 1, context, seqs)

    def prompts(self, context: int) -> Iterator[Batch]:
        """New prompts: one of each length, and a step's worth of them."""
        longest = min(context, self.max_num_batched_tokens)
        for length in doublings(_SHORTEST_PROMPT, longest):
            yield Batch(1, length, length, length)
        for length, seqs in self._bursts(context):
            yield Batch(seqs, length, length, seqs * length)

    def continuations(self, context: int) -> Iterator[Batch]:
        """Steps that also read the cache: a long prompt's later chunk, or prompts beside decodes.

        Their lengths combine in thousands of ways. The others borrow from the nearest of these.
        """
        budget = self.max_num_batched_tokens
        if context > budget:
            yield Batch(1, budget, context, budget)
        for length, prompts in self._bursts(context):
            for seqs in (prompts + 1, 2 * prompts):
                yield self._mixed(seqs, prompts, length, min(length + 1, context))
            for seqs in _COMMON_LOADS:
                yield self._mixed(
                    seqs, 1, length - min(seqs, length // 4), min(_COMMON_CONTEXT, context)
                )

    @property
    def _most_seqs(self) -> int:
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    def _bursts(self, context: int) -> Iterator[tuple[int, int]]:
        """Common prompt lengths, each with how many such prompts fit in a step."""
        budget = self.max_num_batched_tokens
        for length in sorted({min(common, context, budget) for common in _COMMON_PROMPTS}):
            yield length, min(budget // length, self._most_seqs)

    def _mixed(self, seqs: int, prompts: int, length: int, context: int) -> Batch:
        seqs = min(seqs, self._most_seqs)
        tokens = min(prompts * length + seqs - prompts, self.max_num_batched_tokens)
        return Batch(seqs, length, context, tokens)


def doublings(first: int, last: int) -> list[int]:
    steps = (cdiv(last, first) - 1).bit_length()
    return [*(first << step for step in range(steps)), last]
