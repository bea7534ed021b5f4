"""How a model is served, and the batches that vLLM's scheduler then makes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from tuner.core.fields import cdiv, next_power_of_two
from tuner.core.tunable import Cost
from tuner.kernels.attention.batches import KV_LEN, MAX_DECODE_QUERIES, is_even

# The largest of vLLM's defaults, so that a plan covers `vllm serve` and `LLM()` on any card.
MAX_NUM_SEQS, MAX_NUM_BATCHED_TOKENS, BLOCK_SIZE = 1024, 16384, 16

STEPS_PER_IMAGE = 16

_FLOPS_PER_BYTE = 200  # about where a data-centre GPU stops waiting for memory
_DECODING_SEQS = 256  # larger steps than their decode hold prompts, and are rarer in proportion
_MIN_PROMPT, _MIN_PATCHES = 32, 256
_COMMON_PROMPTS = (512, 2048)
_FEW_SEQS, _BUSY_SEQS, _BUSY_CONTEXT = 4, 64, 4096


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
    draft_tokens: int  # num_speculative_tokens
    dtype: str
    kv_dtype: str
    every_batch: bool  # of attention; else the common ones, from which the others borrow

    @property
    def decode_len(self) -> int:
        """The queries of a decoding sequence: its last token, and the drafts to verify."""
        return min(self.draft_tokens + 1, self.max_num_batched_tokens)

    def token_counts(self) -> list[int]:
        """One for each bucket. Every size that a graph is captured at falls in one of them."""
        return doublings(1, self.max_num_batched_tokens)

    def logit_counts(self) -> list[int]:
        """The rows of `lm_head`: one for each sequence, and one for each of its draft tokens."""
        return doublings(1, min(self._max_seqs * self.decode_len, self.max_num_batched_tokens))

    def patch_counts(self) -> list[int]:
        return doublings(_MIN_PATCHES, MAX_NUM_BATCHED_TOKENS)

    def weight(self, cost: Cost, tokens: int) -> float:
        """The least time of a call, times how often a server makes it. It has no unit."""
        steps = min(_DECODING_SEQS * self.decode_len / tokens, 1)
        return max(cost.bytes, cost.flops / _FLOPS_PER_BYTE) * steps

    def common_batches(self) -> list[Batch]:
        """Of attention, as a server launches them."""
        kinds = self.decodes, self.prompts, self.continuations
        return self._launched(batch for kind in kinds for batch in kind(self.max_model_len))

    def every_kind_of_batch(self) -> list[Batch]:
        """Even and uneven, for each power of two of each length. Each is the smallest of its kind.

        Keys and binaries change only at powers of two, so these have all that the server reaches.
        """
        budget, context = self.max_num_batched_tokens, self.max_model_len
        return self._launched(
            Batch(seqs, q_len, kv_len, tokens)
            for seqs, q_len in product(_low_ends(self._max_seqs), _low_ends(min(budget, context)))
            if q_len + seqs - 1 <= budget
            for tokens in (q_len + seqs - 1, min(seqs * q_len, budget))
            for kv_len in doublings(next_power_of_two(q_len), next_power_of_two(context))
        )

    def _launched(self, batches: Iterable[Batch]) -> list[Batch]:
        found: dict[Batch, None] = {}
        for seqs, q_len, kv_len, tokens in batches:
            q_len, kv_len = keyed_lengths(seqs, tokens, q_len, kv_len, self.max_model_len)
            found[Batch(seqs, q_len, KV_LEN.bucket(kv_len), tokens)] = None
        return list(found)

    def decodes(self, context: int) -> Iterator[Batch]:
        """Graphs are captured with the longest context that is allowed, whatever they replay.

        A speculating server has steps of one query too: the drafter's, and those without a draft.
        """
        budget, longest = self.max_num_batched_tokens, min(self.decode_len, context)
        lengths = doublings(_MIN_PROMPT, context) if self.every_batch else [context]
        for q_len in doublings(1, longest) if self.every_batch else sorted({1, longest}):
            counts = doublings(1, min(self._max_seqs, cdiv(budget, q_len)))
            for seqs, length in product(counts, lengths):
                yield Batch(seqs, q_len, max(length, q_len), min(seqs * q_len, budget))

    def prompts(self, context: int) -> Iterator[Batch]:
        """New prompts: one of each length, and several of the common lengths."""
        for length in self._prompt_lengths(context):
            yield Batch(1, length, length, length)
        for length in self._prompt_lengths(context) if self.every_batch else self._common(context):
            for seqs in self._prompt_counts(length):
                yield Batch(seqs, length, length, seqs * length)

    def continuations(self, context: int) -> Iterator[Batch]:
        """Steps that read the cache too: a long prompt's later chunk, or prompts among decodes."""
        budget, busy = self.max_num_batched_tokens, min(_BUSY_SEQS, self._max_seqs)
        if context > budget:
            yield Batch(1, budget, context, budget)
        for length in self._common(context):  # a burst, whose first requests are decoding
            cached = min(length + 1, context)
            for prompts in self._prompt_counts(length):
                yield Batch(prompts, length, cached, prompts * length)
            for seqs in (min(_FEW_SEQS, busy), busy):
                yield self._among_decodes(seqs, length, cached)
            yield self._among_decodes(busy, min(_MIN_PROMPT, length), cached)
        for length in self._prompt_lengths(context):  # a busy server
            yield self._among_decodes(busy, length, min(max(_BUSY_CONTEXT, length + 1), context))
        if self.draft_tokens:
            yield from self._ragged_drafts(context)
        if self.every_batch:
            yield from self._every_continuation(context)

    def _ragged_drafts(self, context: int) -> Iterator[Batch]:
        """Decodes where only some sequences have a draft, as with n-gram lookup. No graph fits."""
        q_len = min(self.decode_len, context)
        for seqs, length in product((_FEW_SEQS, _BUSY_SEQS), self._common(context)):
            seqs, cached = min(seqs, self._max_seqs), min(length + q_len, context)
            steps = range(q_len + seqs - 1, min(seqs * q_len, self.max_num_batched_tokens) + 1)
            if tokens := max((n for n in steps if not is_even(seqs, q_len, n)), default=0):
                yield Batch(seqs, *keyed_lengths(seqs, tokens, q_len, cached, context), tokens)

    def _every_continuation(self, context: int) -> Iterator[Batch]:
        for length in self._prompt_lengths(context):
            for cached in doublings(length, context):
                for prompts in self._prompt_counts(length):
                    yield Batch(prompts, length, cached, prompts * length)
                for seqs in doublings(1, self._max_seqs):
                    yield self._among_decodes(seqs, length, cached)

    @property
    def _max_seqs(self) -> int:
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    def _prompt_lengths(self, context: int) -> list[int]:
        return doublings(_MIN_PROMPT, min(context, self.max_num_batched_tokens))

    def _common(self, context: int) -> list[int]:
        longest = min(context, self.max_num_batched_tokens)
        return sorted({min(length, longest) for length in _COMMON_PROMPTS})

    def _prompt_counts(self, length: int) -> list[int]:
        """A few, and as many as fit in a step."""
        full = min(self.max_num_batched_tokens // length, self._max_seqs)
        return doublings(1, full) if self.every_batch else [min(_FEW_SEQS, full), full]

    def _among_decodes(self, seqs: int, length: int, context: int) -> Batch:
        return Batch(seqs, length, context, length + seqs - 1)


def keyed_lengths(seqs: int, tokens: int, q_len: int, kv_len: int, context: int) -> tuple[int, int]:
    """The upper bounds under which a server launches a step's attention, and so finds a config."""
    if q_len > MAX_DECODE_QUERIES:
        return q_len, kv_len
    if tokens > MAX_DECODE_QUERIES and not is_even(seqs, q_len, tokens):
        return MAX_DECODE_QUERIES + 1, kv_len  # a prompt's last few tokens among decodes
    return q_len, max(kv_len, context)  # as in a graph, so a decode has one config either way


def doublings(first: int, last: int) -> list[int]:
    steps = (cdiv(last, first) - 1).bit_length()
    return [*(first << step for step in range(steps)), last]


def _low_ends(last: int) -> list[int]:
    """1, 2, 3, 5, 9 and so on: the first size after each power of two."""
    return [top // 2 + 1 for top in doublings(1, next_power_of_two(last))]
