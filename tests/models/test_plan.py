"""The shapes of each kind of model. The expected sizes were worked out from vLLM's layers."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models.plans import MOE, assert_tunable, layers, sizes

from tuner.core import registry
from tuner.core.errors import BadInput
from tuner.core.target import Target
from tuner.models import plan_model
from tuner.models.serving import keyed_lengths


def test_a_dense_model_has_fused_projections_and_a_padded_vocabulary(model):
    plan = plan_model(model(), tp=2)
    assert {layer: sizes(plan, layer) for layer in layers(plan) - {"attention"}} == {
        "qkv_proj": {(3072, 4096)},
        "o_proj": {(4096, 2048)},
        "gate_up_proj": {(14336, 4096)},
        "down_proj": {(4096, 7168)},
        "lm_head": {(16032, 4096)},
    }
    assert sizes(plan, "attention", "heads kv_heads head_dim page causal") == {
        (16, 4, 128, 16, True)
    }
    assert plan.uncovered == []


def test_kv_heads_are_copied_when_there_are_more_ranks(model):
    plan = plan_model(model(num_key_value_heads=2), tp=8)
    assert sizes(plan, "qkv_proj") == {((4 + 2) * 128, 4096)}
    assert sizes(plan, "attention", "heads kv_heads") == {(4, 1)}


def test_every_captured_graph_finds_its_buckets_in_the_plan(model):
    plan = plan_model(model(**MOE), max_model_len=5000)
    tunables = {tunable.name: tunable for tunable, _ in plan.shapes}
    for size in (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)):
        for kernel, fields in {
            "linear": {"m": size, "n": 6144, "k": 4096},
            "moe": {"m": size, "experts": 60, "n": 1024, "k": 4096, "top_k": 4},
            "attention": {
                "seqs": size, "q_len": 1, "kv_len": 5000,
                "heads": 32, "kv_heads": 8, "head_dim": 128,
            },
        }.items():  # fmt: skip
            tunable = tunables[kernel]
            assert (
                tunable,
                tunable.bucket(tunable.shape(fields | {"dtype": "bf16"})),
            ) in plan.shapes


def steps(requests, prompt, early, budget=16384):
    """The batches of a burst under chunked prefill. Only `early` requests make the first step."""
    done = [0] * requests
    while min(done) < prompt:
        left, queries, keys = budget, [], []
        for request in range(requests if any(done) else early):
            if taken := min(max(prompt - done[request], 1), left):
                done[request] += taken
                left -= taken
                queries.append(taken)
                keys.append(done[request])
        lengths = {"q_len": max(queries), "kv_len": max(keys), "q_tokens": sum(queries)}
        yield {"seqs": len(queries), **lengths}


@pytest.mark.parametrize(
    ("every_batch", "bursts"),
    [
        (False, [(1, 8000), (16, 2048), (64, 512)]),
        (True, [(40, 100), (7, 3000), (30, 20), (9, 700)]),
    ],
)
def test_bursts_of_prompts_find_their_buckets_whenever_they_arrive(model, every_batch, bursts):
    planned = plan_model(model(), every_batch=every_batch).shapes
    attention, heads = registry.find("attention"), {"heads": 32, "kv_heads": 8, "head_dim": 128}
    for requests, prompt in bursts:
        for early in range(1, requests + 1):
            for batch in steps(requests, prompt, early):
                shape = attention.shape({**batch, **heads, "dtype": "bf16"})
                assert shape["batch"] == "decode" or (attention, attention.bucket(shape)) in planned


def test_the_servers_limits_bound_the_batches(model):
    plan = plan_model(model(), max_num_seqs=24, max_num_batched_tokens=600, block_size=64)
    assert max(sizes(plan, "qkv_proj", "m")) == (1024,)
    assert max(sizes(plan, "lm_head", "m")) == (32,)
    assert sizes(plan, "attention", "page") == {(64,)}


def test_the_largest_weights_come_first_and_no_shape_twice(model):
    plan = plan_model(model(**MOE))
    assert (plan.launches[0].layers, plan.launches[-1].layers) == (("experts",), ("router",))
    assert len({(t.name, *shape.values()) for t, shape in plan.shapes}) == len(plan.shapes)
    # At about 2 s for a linear shape and 5 s for another, this is what fits in six minutes.
    assert sum(2 if tunable.name == "linear" else 5 for tunable, _ in plan.shapes) <= 360


def test_experts_are_cut_by_tensor_parallelism_or_dealt_out_whole(model):
    cut, dealt = (plan_model(model(**MOE), tp=8, expert_parallel=ep) for ep in (False, True))
    assert sizes(cut, "experts", "experts n k top_k") == {(60, 128, 4096, 4)}
    assert sizes(dealt, "experts", "experts n") == {(8, 1024), (7, 1024)}
    assert sizes(dealt, "router") == {(60, 4096)}
    assert "gate_up_proj" not in layers(cut)
    assert "gate_up_proj" in layers(plan_model(model(**MOE, mlp_only_layers=[0])))


def test_dtypes_follow_the_server(model):
    assert sizes(plan_model(model(torch_dtype="float32")), "o_proj", "dtype") == {("bf16",)}
    plan = plan_model(model(), dtype="half", kv_cache_dtype="fp8_e4m3", quantization="fp8")
    assert sizes(plan, "attention", "dtype kv_dtype") == {("fp16", "fp8")}
    assert sizes(plan, "o_proj", "quant") == {("fp8_tensor",)}


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"model_type": None}, {}, "is unknown: the config has no model_type"),
        ({"head_dim": 1024}, {}, "attention is left out: head_dim must be"),
        ({"layer_types": ["mamba", "attention"] * 4}, {}, "4 mamba layers are left out"),
        (MOE | {"hidden_act": "tanh"}, {}, "The experts are left out"),
        (MOE | {"quantization_config": {"quant_method": "gguf"}}, {}, "gguf"),
        (
            MOE | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
            {"tp": 16},
            "cannot split fp8 blocks",
        ),
    ],
)
def test_what_is_not_covered_is_named(model, changes, options, words):
    assert words in " ".join(plan_model(model(**changes), **options).uncovered)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, {"tp": 3}, r"num_attention_heads \(32\) cannot be split over 3"),
        ({}, {"tp": 0}, "tp must be a whole number"),
        ({}, {"draft_tokens": -1}, "draft_tokens must be a whole number from 0 to 256"),
        ({}, {"max_model_len": 0}, "max_model_len must be"),
        ({}, {"dtype": "int8"}, "dtype must be one of"),
        ({}, {"kv_cache_dtype": "fp16"}, "kv_cache_dtype must be auto, bf16 or fp8"),
        ({"hidden_size": None, "model_type": None}, {}, "config.json: hidden_size is missing"),
        ({"hidden_size": "wide"}, {}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 10**9}, {}, "num_hidden_layers must be .* to 4096"),
        ({"layer_types": ["full_attention"]}, {}, "1 entries for 8 layers"),
        (MOE | {"num_experts_per_tok": 61}, {}, "more than the 60 experts"),
    ],
)
def test_refusals(model, changes, options, cause):
    with pytest.raises(BadInput, match=cause):
        plan_model(model(**changes), **options)


def steps_of_a_burst(requests, prompt, arrivals, budget=16384):
    """Each step's (new tokens, length) pairs, as vLLM schedules requests that arrive in groups."""
    lengths, waiting = [], 0
    while requests or waiting or lengths:
        arrived = min(next(arrivals), requests)
        requests, waiting, room, step = requests - arrived, waiting + arrived, budget, []
        while room and (len(step) < len(lengths) or waiting):
            if len(step) == len(lengths):
                lengths.append(0)
                waiting -= 1
            known = lengths[len(step)]
            new = min(max(prompt - known, 1), room)
            lengths[len(step)], room = known + new, room - new
            step.append((new, known + new))
        lengths = [length for length in lengths if length < prompt + 16]
        yield step


@pytest.mark.parametrize(("requests", "prompt"), [(1, 8000), (16, 2048), (64, 512)])
def test_the_plan_covers_a_burst_however_it_arrives(model, requests, prompt):
    launches = [each for each in plan_model(model()).launches if "kv_len" in each.shape]
    planned, (attention, layer, *_) = [each.shape for each in launches], launches[0]
    fixed = {name: layer[name] for name in ("heads", "kv_heads", "head_dim", "dtype")}
    draw = random.Random(0)
    for _ in range(100):
        arrivals = iter(lambda: draw.choice([1, 2, draw.randint(1, requests)]), None)
        for step in steps_of_a_burst(requests, prompt, arrivals):
            new, lengths = zip(*step, strict=True)
            q_len, kv_len = keyed_lengths(len(step), sum(new), max(new), max(lengths), 8192)
            sizes = {"seqs": len(step), "q_len": q_len, "kv_len": kv_len, "q_tokens": sum(new)}
            assert attention.bucket(attention.shape(sizes | fixed)) in planned, step


def attention_of_step(queries, kv_len):
    """What a server looks up for sequences with these numbers of queries."""
    attention, seqs, tokens = registry.find("attention"), len(queries), sum(queries)
    q_len, kv_len = keyed_lengths(seqs, tokens, max(queries), kv_len, 8192)
    batch = {"seqs": seqs, "q_len": q_len, "kv_len": kv_len, "q_tokens": tokens}
    heads = {"heads": 32, "kv_heads": 8, "head_dim": 128, "dtype": "bf16"}
    return attention, attention.bucket(attention.shape(batch | heads))


@pytest.mark.parametrize("drafts", [1, 2, 4, 7, 15, 16])
def test_a_speculating_server_finds_its_graphs_and_ragged_steps(model, drafts):
    planned, q_len = plan_model(model(), draft_tokens=drafts).shapes, drafts + 1
    for size in (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)):
        assert attention_of_step([q_len] * -(-size // q_len), 8192) in planned
    draw = random.Random(0)
    for _ in range(200 if drafts < 16 else 0):
        seqs = draw.choice([2, 3, 4, draw.randint(1, 1024)])
        queries = draw.choices([1, q_len], [draw.random(), draw.random()], k=seqs)
        assert attention_of_step(queries, draw.randint(512, 8192)) in planned, queries


def test_drafts_add_to_a_plan_within_the_servers_limits(model):
    limits = {"max_num_seqs": 24, "max_num_batched_tokens": 128}
    plain, short, long = (plan_model(model(), draft_tokens=n, **limits) for n in (0, 1, 7))
    assert all(shape in long.shapes for shape in plain.shapes)
    assert [max(sizes(plan, "lm_head", "m")) for plan in (plain, short, long)] == [
        (32,), (64,), (128,),
    ]  # fmt: skip
    batches = sizes(long, "attention", "batch q_len seqs")
    assert {batch[1:] for batch in batches if batch[0] == "decode"} == {
        *((1, seqs) for seqs in (1, 2, 4, 8, 16, 32)),
        *((8, seqs) for seqs in (1, 2, 4, 8, 16)),
    }
    shorter = attention_of_step([3] * 4, 8192)
    assert shorter not in long.shapes
    assert shorter in plan_model(model(), draft_tokens=7, every_batch=True, **limits).shapes


@settings(max_examples=30)
@given(st.integers(1, 50_000), st.integers(1, 2000), st.integers(1, 40_000), st.integers(0, 40))
def test_any_limits_give_batches_that_attention_takes(model, length, seqs, tokens, drafts):
    limits = {"max_model_len": length, "max_num_seqs": seqs, "max_num_batched_tokens": tokens}
    plan = plan_model(model(), draft_tokens=drafts, **limits)
    assert plan.uncovered == []
    assert_tunable(plan)


@pytest.mark.parametrize(
    ("options", "target", "words"),
    [
        ({}, "sm_75:40", ["no bf16"]),
        ({"dtype": "fp16"}, "sm_75:40", []),
        ({"quantization": "fp8"}, "sm_80:108", ["cannot multiply fp8"]),
        ({"kv_cache_dtype": "fp8"}, "gfx90a:104", ["KV cache"]),
        ({"quantization": "fp8", "kv_cache_dtype": "fp8"}, "gfx942:304", []),
    ],
)
def test_dtypes_that_a_target_cannot_run(model, options, target, words):
    found = plan_model(model(), **options).warnings(Target.parse(target))
    assert all(word in sentence for word, sentence in zip(words, found, strict=True))


def test_shapes_that_stay_on_vllms_kernels_are_marked_and_come_last(model):
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    plan = plan_model(model(**MOE, quantization_config=blocks))
    marked = [launch for launch in plan.launches if launch.problem]
    assert {launch.layers for launch in marked} == {("qkv_proj",), ("o_proj",)}
    assert plan.launches[-len(marked) :] == marked
    own = plan_model(model(**MOE, quantization_config=blocks), engine="vllm")
    assert layers(own) == {"qkv_proj", "o_proj", "experts"}
    assert not any(launch.problem for launch in own.launches)
