"""What only a GPU can show: FlashAttention-3, graphs, 64-bit offsets, Hopper's schedule."""

import math
import random

import pytest
import torch
from support.attention import Batch, assert_close, indices
from support.kernels import need_hopper, relative_error

pytestmark = pytest.mark.gpu

SPECIALIZED = {"schedule": "specialized", "block_m": 128, "block_n": 128}
THREE_CONSUMERS = {**SPECIALIZED, "block_m": 192, "block_n": 64, "num_stages": 3}
STREAM_K = {**SPECIALIZED, "block_m": 64, "block_n": 64, "num_stages": 3, "split": 1}
SPLIT = {"block_m": 16, "block_n": 64, "split": 4}
TALL_STREAM_K = {**SPECIALIZED, "split": 1}
MERGE_LAUNCH = {**SPLIT, "merge_launch": True}
APART = {"split": 1, "merge_launch": True}
HALVES = {**STREAM_K, **APART, "num_stages": 2}
PEELED = {"block_m": 64, "block_n": 32, "peel": True, "split": 2}
GROUPED = {"heads": 32, "kv_heads": 8, "dim": 128}
LATENT = {"heads": 16, "kv_heads": 1, "dim": 576, "v_dim": 512, "latent": True}
IN_PARTS = {**LATENT, "q_v": "heads_first"}  # as in vLLM 0.24
DECODE = [(1, 5000), (1, 17), (0, 0), (1, 700)]
DRAFTS = [(16, 4000), (0, 7), (5, 0), (16, 9), *[(3, 40 * n) for n in range(140)]]
PREFILL = [(700, 700), (650, 1000), (690, 300), (700, 0)]
MIXED = [(1, 3000), (600, 1500), (0, 40), *[(1, 300)] * 70, (3, 2), (40, 129)]


@pytest.mark.parametrize(
    ("lengths", "config", "options"),
    [
        (PREFILL, {}, {"dim": 128, "heads": 32, "kv_heads": 8}),
        (MIXED, {}, {"dim": 128, "heads": 12, "window": (200, 0), "layout": "interleaved"}),
        (MIXED, {"decode_split": 2}, {"dim": 64, "heads": 14, "page": 544, "sinks": True}),
        (PREFILL, {}, {"dim": 72, "heads": 2, "page": 0, "causal": False}),
        (PREFILL, {}, {"dim": 80, "page": 1, "dtype": torch.float16, "softcap": 2.0}),
        (PREFILL, {}, {"dim": 96, "alibi": True, "causal": False, "window": (70, 30)}),
        (PREFILL, {"block_n": 64}, {"dim": 192, "v_dim": 128, "layout": "heads_first"}),
        (PREFILL, {"block_n": 64}, {"dim": 256}),
        (MIXED, THREE_CONSUMERS, {"dim": 64, "heads": 8, "kv_heads": 1}),
        (DECODE, {}, {"dim": 8}),
        (DECODE, STREAM_K, {"dim": 128, "heads": 32, "kv_heads": 8, "sinks": True}),
        (MIXED, STREAM_K, {"dim": 80, "heads": 3, "kv_heads": 3, "page": 1, "window": (900, 0)}),
        (DRAFTS, {**STREAM_K, "split": 2}, {"dim": 64, "heads": 14, "page": 48, "alibi": True}),
        (DRAFTS, {"split": 1}, {"dim": 128, "heads": 12, "page": 0, "causal": False}),
        ([(70, 9000), *MIXED], {"split": 1}, {"dim": 128, "heads": 16}),
        ([(70, 9000), *MIXED], {"split": 1, "block_n": 64}, {"dim": 256, "page": 544}),
        (MIXED[2:], {"split": 1}, {"dim": 128, "heads": 20, "kv_heads": 5}),
        (PREFILL, {**THREE_CONSUMERS, "split": 1}, {"dim": 64, "heads": 32, "kv_heads": 8}),
        ([(90, 7000), (80, 90)], {"split": 2}, {"dim": 64, "heads": 20, "kv_heads": 5}),
        (DECODE, {**STREAM_K, "block_n": 32}, {"dim": 256, "dtype": torch.float16}),
        (DRAFTS, {**STREAM_K, **APART}, {"dim": 80, "heads": 14, "sinks": True}),
        (DECODE, {**STREAM_K, **APART}, {"dim": 8, "dtype": torch.float16}),
        (DECODE, {**STREAM_K, **APART}, {"dim": 88, "window": (2000, 0), "page": 48}),
        (DRAFTS, {**APART, "block_n": 64}, {"dim": 256, "heads": 6, "kv_heads": 1}),
        ([(70, 9000), *MIXED], APART, {"dim": 128, "heads": 20, "kv_heads": 5, "alibi": True}),
        (PREFILL, {**THREE_CONSUMERS, **APART}, {"dim": 64, "heads": 32, "kv_heads": 8}),
        pytest.param(DECODE, HALVES, {**LATENT, "page": 64}, id="mla"),
        pytest.param(DRAFTS, HALVES, {**LATENT, "heads": 20, "sinks": True}, id="mla_drafts"),
        pytest.param(MIXED, HALVES, {**LATENT, "heads": 72, "window": (900, 0)}, id="mla_mixed"),
        pytest.param(
            DECODE, {**HALVES, "block_n": 32, "num_stages": 4},
            {**LATENT, "dim": 288, "v_dim": 256, "dtype": torch.float16, "page": 0}, id="mla_small",
        ),
        pytest.param(DECODE, HALVES, IN_PARTS, id="q_v"),
        pytest.param(
            PREFILL, {**HALVES, "split": 0}, {**IN_PARTS, "heads": 5, "q_v": "interleaved"},
            id="q_v_prompts",
        ),
        pytest.param(
            DRAFTS, HALVES, {**IN_PARTS, "dim": 280, "v_dim": 256, "page": 0}, id="q_v_small"
        ),
        pytest.param(
            MIXED, {"block_n": 64}, {**IN_PARTS, "dim": 192, "v_dim": 128, "kv_heads": 2},
            id="q_v_narrow",
        ),
    ],
)  # fmt: skip
def test_the_specialized_schedule(lengths, config, options):
    need_hopper()
    batch, config = Batch(lengths, **options), {**SPECIALIZED, **config}
    first = batch.check(config, with_lse=True)
    assert all(torch.equal(batch.check(config, with_lse=True), first) for _ in range(3))


@pytest.mark.parametrize(
    ("config", "layer", "most_queries"),
    [
        (HALVES, {**LATENT, "page": 64}, 5),
        (HALVES, IN_PARTS, 300),
        (TALL_STREAM_K, GROUPED, 300),
        ({**SPECIALIZED, **APART}, GROUPED, 300),
    ],
    ids=["mla", "q_v", "mixed", "mixed_apart"],
)
def test_stream_k_on_seeded_random_batches(config, layer, most_queries):
    """Only the lengths are drawn, so that a few binaries serve all the batches."""
    need_hopper()
    rng = random.Random(0)
    for _ in range(12):
        longest = rng.choice([70, 700, 7000])
        queries = [rng.choice([0, 1, 1, 1, 2, most_queries]) for _ in range(rng.randint(4, 30))]
        lengths = [(q_len, int(longest * rng.random() ** 3)) for q_len in queries]
        lengths += [(most_queries, rng.randint(0, 3 * longest)), (1, longest)]
        rng.shuffle(lengths)
        Batch(lengths, **layer).check(config, with_lse=True)


@pytest.mark.parametrize(
    "options",
    [
        {"dim": 128, "softcap": 2.0, "window": (200, 0)},
        {"dim": 96, "alibi": True, "causal": False, "window": (70, 30), "page": 48},
        {"dim": 72, "page": 0, "dtype": torch.float16},
        {"dim": 256, "sinks": True},
    ],
)
def test_the_peeled_loops_which_mask_in_ptx_on_nvidia(options):
    Batch(MIXED, **options).check(PEELED, with_lse=True)


@pytest.mark.parametrize("keys", [100, 200, 500, 1000, 2000, 4000, 8000, 16000])
def test_the_second_launch_merges_any_number_of_splits(keys):
    """With two programs for each SM, the longest has more splits than are loaded at once."""
    need_hopper()
    Batch([(1, keys), (2, 90)], **LATENT, page=64).check({**HALVES, "split": 2}, with_lse=True)


@pytest.mark.parametrize(
    ("config", "layer"),
    [({**STREAM_K, **APART}, {"dim": 64, "kv_heads": 1}), (HALVES, LATENT)],
    ids=["apart", "mla"],
)
def test_partial_results_hold_the_largest_fp16_values(config, layer):
    """Most probabilities round up by almost half a step, and their sum does not."""
    need_hopper()
    batch = Batch([(1, 4096)], **layer, page=0, dtype=torch.float16)
    q, k, v = (batch.call[name].zero_() for name in "qkv")
    q[..., -1], k[..., -1], k[::16, :, -1] = 1, -1, 0
    v[..., 0], v[..., 1], v[:2048, :, 2:4], v[2048:, :, 3] = 65504, -65504, 65504, -65504
    out = batch.run(config, softmax_scale=-math.log(0.5 + 0.55 * 2**-11))[0, :, :4].float()
    expected = out.new_tensor([65504, -65504, 32752, 0]).expand_as(out)
    torch.testing.assert_close(out, expected, rtol=0, atol=16)


@pytest.mark.parametrize("num_splits", [1, 2, 32])
def test_the_default_takes_a_limit_on_splits(num_splits):
    Batch(DECODE, dim=64).check(num_splits=num_splits)


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        (DECODE, {"dim": 64, "heads": 16, "sinks": True, "window": (127, 0)}),
        (PREFILL, {"dim": 128, "heads": 12, "softcap": 20.0}),
        (PREFILL, {"dim": 72, "page": 0, "causal": False, "window": (100, 20)}),
        (MIXED, {"dim": 128, "heads": 32, "kv_heads": 8}),
        pytest.param(MIXED, {**IN_PARTS, "scale": 0.05}, id="q_v"),
    ],
)
def test_agrees_with_flash_attention_3(lengths, options):
    need_hopper()
    peer = pytest.importorskip("vllm.vllm_flash_attn")
    batch = Batch(lengths, **options)
    clean = {name: batch.call[name].nan_to_num(0) for name in "kv"}
    theirs = peer.flash_attn_varlen_func(**{**batch.call, **clean}, fa_version=3)
    ours, expected = batch.check(), batch.answer()[0]
    assert relative_error(ours, theirs) < 6e-3
    assert relative_error(ours, expected) < 1.5 * relative_error(theirs, expected)


@pytest.mark.parametrize("page", [16, 0])
@pytest.mark.parametrize("config", [SPLIT, STREAM_K], ids=["portable", "specialized"])
def test_offsets_past_2_to_the_31(config, page):
    if config is STREAM_K:
        need_hopper()
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    memory = torch.empty(2**31 + 2**26, dtype=torch.bfloat16, device="cuda")
    batch = Batch([(150, 900), (1, 700)], dim=64, page=page)
    k, v, q = (batch.call[name] for name in "kvq")
    skipped = 2**31 // k[0].numel()
    caches = [memory[at:][: (skipped + len(k)) * k[0].numel()] for at in (0, 2**24)]
    far = {n: cache.view(-1, *k.shape[1:]) for n, cache in zip("kv", caches, strict=True)}
    far["k"][skipped:], far["v"][skipped:] = k, v
    moved = "block_table" if page else "cu_seqlens_k"
    batch.check(config, **far, **{moved: batch.call[moved] + skipped})

    skipped = 2**31 // q[0].numel()
    far_q = memory[: (skipped + len(q)) * q[0].numel()].view(-1, *q.shape[1:])
    far_q[skipped:] = q
    out = batch.run(config, q=far_q, cu_seqlens_q=batch.call["cu_seqlens_q"] + skipped)
    assert_close(out[skipped:], batch.answer()[0])


@pytest.mark.parametrize(
    ("queries", "config", "latent"),
    [
        *(([1] * 6, config, None) for config in (None, MERGE_LAUNCH, PEELED)),
        pytest.param([1] * 6, HALVES, LATENT, id="mla"),
        pytest.param([1] * 6, None, IN_PARTS, id="q_v"),
        *(
            ([1, 1, 1, 1, 1, 40], config, None)
            for config in (TALL_STREAM_K, {**SPECIALIZED, **APART}, None)
        ),
    ],
)
def test_a_graph_follows_the_lengths_that_it_is_replayed_on(queries, config, latent):
    """On Hopper, the mixed batch changes between stream-K and whole tiles, which share counters."""
    layer = latent or {"heads": 8, "dim": 128}
    batch = Batch([(q_len, 9000) for q_len in queries], **layer)
    if "schedule" in (config or {}):
        need_hopper()
    keys, values = batch.keys, batch.values
    batch.run(config, max_seqlen_k=131072)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = batch.run(config, max_seqlen_k=131072)
    for counts in ([9000] * 6, [1, 2, 3, 0, 17, 40], [5, 9000, 300, 0, 2000, 1]):
        batch.call["seqused_k"].copy_(indices(counts))
        batch.lengths = list(zip(queries, counts, strict=True))
        batch.keys = [k[:n] for k, n in zip(keys, counts, strict=True)]
        batch.values = [v[:n] for v, n in zip(values, counts, strict=True)]
        out.fill_(math.nan)
        graph.replay()
        assert_close(out, batch.answer()[0])


@pytest.mark.parametrize(
    ("lengths", "config"), [(DECODE, SPLIT), (DECODE, MERGE_LAUNCH), (DECODE, None), (MIXED, None)]
)
def test_a_call_sees_what_the_call_before_it_wrote(lengths, config):
    batch = Batch(lengths, dim=64)

    def chain(pause):
        q = batch.call["q"]
        for _ in range(6):
            q = batch.run(config, q=q)
            pause()
        return q

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    for _ in range(5):
        graph.replay()
        assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("lengths", "config", "options"),
    [
        ([(1, 8192)], None, GROUPED),
        ([(1, 8192)], {**STREAM_K, "block_n": 32, "num_stages": 2, "split": 2}, GROUPED),
        ([(40, 8192), (1, 900)], TALL_STREAM_K, GROUPED),
        ([(40, 8192), (1, 900)], {**SPECIALIZED, **APART}, GROUPED),
        ([(300, 700), (1, 900)], TALL_STREAM_K, GROUPED),
        ([(40, 8192), (1, 900)], PEELED, GROUPED),
        ([(1, 8192)], {**MERGE_LAUNCH, "split": 1, "swap": True}, LATENT),
        ([(1, 8192), (2, 300)], HALVES, LATENT),
        ([(1, 8192), (20, 300)], HALVES, IN_PARTS),
    ],
    ids=["default", "two", "mixed", "apart", "whole_tiles", "peeled", "mla", "mla_halves", "q_v"],
)
def test_every_call_of_many_replays_gives_the_same_bits(lengths, config, options):
    """Races are rare, so this looks at 60,000 calls that overlap by dependent launch."""
    need_hopper()
    batches = [Batch(lengths, **options) for _ in range(6)]
    expected = torch.cat([batch.check(config) for batch in batches])
    outs, graph = torch.empty_like(expected), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for batch, out in zip(batches, outs.chunk(6), strict=True):
            batch.run(config, out=out)
    wrong, unwritten = (torch.zeros_like(outs[..., 0], dtype=torch.int32) for _ in range(2))
    for replay in range(10_000):
        outs.fill_(math.nan)
        graph.replay()
        wrong += (outs != expected).any(2)
        unwritten += outs.isnan().all(2)
        if replay % 2:
            torch.cuda.synchronize()  # every other replay starts on an idle card
    assert not wrong.any(), f"by token and head: {wrong.tolist()}; unwritten: {unwritten.tolist()}"


@pytest.mark.parametrize(
    "config",
    [
        SPLIT, {**MERGE_LAUNCH, "swap": True}, PEELED, STREAM_K, {**STREAM_K, **APART},
        TALL_STREAM_K, SPECIALIZED, HALVES,
    ],
    ids=[
        "split", "merge_launch", "peeled", "stream_k", "apart", "tall_stream_k", "whole_tiles",
        "mla",
    ],
)  # fmt: skip
def test_memory_safety_of_attention(config):
    """Short, for compute-sanitizer."""
    if "schedule" in config:
        need_hopper()
    lengths = [(1, 1100), (0, 0), (150, 170), (2, 1)]
    layer = LATENT if config is HALVES else {"heads": 6, "dim": 72}
    Batch(lengths, **layer, window=(600, 0), sinks=True).check(config, with_lse=True)


@pytest.mark.parametrize(
    "config", [{**SPLIT, "block_n": 32}, HALVES], ids=["portable", "specialized"]
)
def test_memory_safety_of_attention_with_q_v(config):
    if "schedule" in config:
        need_hopper()
    Batch([(1, 1100), (0, 0), (21, 170), (2, 1)], **IN_PARTS).check(config, with_lse=True)
