"""The shapes of each kind of model. The expected sizes were worked out from vLLM's layers."""

import json
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.core import registry
from tuner.core.errors import BadInput
from tuner.core.target import Target
from tuner.models import plan_model
from tuner.models.serving import keyed_lengths

SHARED = Path(__file__).resolve().parents[3] / "shared/models"

MOE = {
    "model_type": "qwen3_moe",
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1024,
}
MLA = MOE | {
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 1,
    "n_shared_experts": 2,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
HYBRID = {
    "model_type": "qwen3_next",
    "head_dim": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
TOWER = {"depth": 2, "hidden_size": 1152, "num_heads": 16, "intermediate_size": 4304}


def sizes(plan, layer, fields="n k"):
    launches = (launch for launch in plan.launches if layer in launch.layers)
    return {tuple(launch.shape[name] for name in fields.split()) for launch in launches}


def layers(plan):
    return {layer for launch in plan.launches for layer in launch.layers}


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


def test_mla_decodes_on_the_compressed_cache_and_prefills_on_whole_heads(model):
    plan, heads = plan_model(model(**MLA), tp=4), "heads kv_heads head_dim v_dim page"
    assert sizes(plan, "MLA decode", heads) == {(8, 1, 576, 512, 16)}
    assert sizes(plan, "MLA prefill", heads) == {(8, 8, 192, 128, 0)}
    assert sizes(plan, "fused_qkv_a_proj") == {(2112, 4096)}
    assert sizes(plan, "q_b_proj") == {(1536, 1536)}
    assert sizes(plan, "kv_b_proj") == {(2048, 512)}
    assert sizes(plan, "shared gate_up_proj") == {(1024, 4096)}
    assert sizes(plan, "down_proj") == {(4096, 3584)}
    lite = plan_model(model(**MLA | {"q_lora_rank": None}))
    assert sizes(lite, "q_proj") | sizes(lite, "kv_a_proj_with_mqa") == {(6144, 4096), (576, 4096)}


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({}, {128}),
        ({"use_sliding_window": False}, {0}),
        ({"use_sliding_window": True, "max_window_layers": 4}, {0, 128}),
        ({"model_type": "gemma2"}, {0, 128}),
        ({"layer_types": ["sliding_attention", "full_attention"] * 4}, {0, 128}),
        ({"layer_types": ["full_attention"] * 8}, {0}),
    ],
)
def test_sliding_layers(model, changes, windows):
    plan = plan_model(model(sliding_window=128, **changes))
    assert {shape["window"] for _, shape in plan.shapes if "window" in shape} == windows


def test_linear_attention_is_named_and_enlarges_the_pages(model):
    plan = plan_model(model(**HYBRID))
    assert sizes(plan, "in_proj_qkvz") == {(12288, 4096)}
    assert sizes(plan, "qkv_proj") == {((2 * 16 + 4) * 256, 4096)}
    assert sizes(plan, "attention", "page") == {(544,)}
    assert ["6 linear-attention layers" in sentence for sentence in plan.uncovered] == [True]


def test_nested_text_and_vision_configs(model):
    text = json.loads(Path(model()).read_text())
    plan = plan_model(model(hidden_size=1, text_config=text, vision_config=TOWER), tp=2)
    assert sizes(plan, "o_proj") == {(4096, 2048)}
    assert sizes(plan, "vision attn.qkv") == {(1728, 1152)}
    assert sizes(plan, "vision attention", "heads head_dim causal page") == {(8, 72, False, 0)}
    odd = plan_model(model(vision_config={"depth": 2}))
    assert odd.uncovered == ["The vision tower is left out: vision_config.hidden_size is missing."]


def test_an_encoder_has_no_mask_gate_or_logits(model):
    plan = plan_model(model(model_type="bert", torch_dtype=None))
    assert layers(plan) == {"qkv_proj", "o_proj", "up_proj", "down_proj", "attention"}
    assert sizes(plan, "attention", "causal page dtype") == {(False, 0, "fp16")}


def compressed(**weights):
    group = {"weights": {"type": "float", "num_bits": 8, **weights}, "input_activations": {"a": 1}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("stored", "quant"),
    [
        ({"quant_method": "fp8"}, "fp8_tensor"),
        ({"quant_method": "FP8", "weight_block_size": [128, 128]}, "fp8_block"),
        (
            {"quant_method": "fp8", "modules_to_not_convert": ["model.layers.0.mlp.gate"]},
            "fp8_tensor",
        ),
        (compressed(strategy="channel") | {"ignore": ["re:.*mlp.gate$", "re:("]}, "fp8_channel"),
        (compressed(strategy="block", block_structure=[128, 128]), "fp8_block"),
    ],
)
def test_fp8_spares_the_router_and_the_logits(model, stored, quant):
    plan = plan_model(model(**MOE, quantization_config=stored))
    assert sizes(plan, "experts", "quant") == sizes(plan, "qkv_proj", "quant") == {(quant,)}
    assert sizes(plan, "router", "quant") == sizes(plan, "lm_head", "quant") == {("none",)}


@pytest.mark.parametrize(
    ("skipped", "quants"),
    [
        ("model.layers.*.self_attn", {"none"}),
        ("o_proj", {"none"}),
        ("re:.*self_attn", {"none"}),
        ("model.layers.3.self_attn.o_proj", {"none", "fp8_tensor"}),
    ],
)
def test_modules_that_a_checkpoint_leaves_unquantized(model, skipped, quants):
    plan = plan_model(
        model(quantization_config={"quant_method": "fp8", "ignored_layers": [skipped]})
    )
    assert {quant for (quant,) in sizes(plan, "o_proj", "quant")} == quants
    assert sizes(plan, "down_proj", "quant") == {("fp8_tensor",)}


@pytest.mark.parametrize(
    "stored", [{"quant_method": "awq", "bits": 4}, compressed(type="int", num_bits=4)]
)
def test_int4_layers_are_named_and_left_out(model, stored):
    plan = plan_model(model(**MOE, quantization_config=stored))
    assert layers(plan) == {"attention", "router", "lm_head"}
    (sentence,) = plan.uncovered
    assert "int4" in sentence
    assert "qkv_proj, o_proj, experts" in sentence


def test_dtypes_follow_the_server(model):
    assert sizes(plan_model(model(torch_dtype="float32")), "o_proj", "dtype") == {("bf16",)}
    plan = plan_model(model(), dtype="half", kv_cache_dtype="fp8_e4m3", quantization="fp8")
    assert sizes(plan, "attention", "dtype kv_dtype") == {("fp16", "fp8")}
    assert sizes(plan, "o_proj", "quant") == {("fp8_tensor",)}


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"model_type": "novel"}, {}, "'novel' is unknown"),
        ({"head_dim": 1024}, {}, "attention is left out: head_dim must be"),
        ({"layer_types": ["mamba", "attention"] * 4}, {}, "4 mamba layers are left out"),
        (MOE | {"hidden_act": "tanh"}, {}, "The experts are left out"),
        (MOE | {"quantization_config": {"quant_method": "mxfp4"}}, {}, "mxfp4"),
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
        ({}, {"max_model_len": 0}, "max_model_len must be"),
        ({}, {"dtype": "int8"}, "dtype must be one of"),
        ({}, {"kv_cache_dtype": "fp16"}, "kv_cache_dtype must be auto, bf16 or fp8"),
        ({"hidden_size": None}, {}, "config.json: hidden_size is missing"),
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


def assert_tunable(plan):
    target = Target.parse("sm_90:132")
    for tunable, shape in plan.shapes:
        assert tunable.bucket(tunable.shape(shape)) == shape
        assert tunable.problem(tunable.default(shape, target), shape, target) is None


@settings(max_examples=30)
@given(st.integers(1, 50_000), st.integers(1, 2000), st.integers(1, 40_000))
def test_any_limits_give_batches_that_attention_takes(model, length, seqs, tokens):
    plan = plan_model(
        model(), max_model_len=length, max_num_seqs=seqs, max_num_batched_tokens=tokens
    )
    assert plan.uncovered == []
    assert_tunable(plan)


_JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 70)
    | st.integers()
    | st.floats()
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=3,
)
_FIELDS = sorted({
    *MLA, *HYBRID, "hidden_size", "num_hidden_layers", "torch_dtype", "layer_types",
    "quantization_config", "vision_config", "text_config", "moe_layer_freq", "mlp_only_layers",
    "sliding_window",
})  # fmt: skip


@settings(max_examples=150)
@given(
    st.sampled_from([MOE, MLA, HYBRID]),
    st.dictionaries(st.sampled_from(_FIELDS), _JUNK, max_size=2),
)
def test_a_damaged_config_is_planned_or_refused_in_a_line(model, base, damage):
    try:
        plan = plan_model(model(**base | damage), max_num_batched_tokens=2)
    except BadInput as error:
        assert "config.json: " in str(error)
        assert "\n" not in str(error)
    else:
        assert plan.shapes or plan.uncovered


if SHARED.is_dir():

    @pytest.mark.parametrize("path", sorted(SHARED.glob("*.json")), ids=lambda path: path.stem)
    def test_real_configs(path):
        for tp in (1, 2):
            plan = plan_model(str(path), tp=tp)
            kernels = {tunable.name for tunable, _ in plan.shapes}
            has_experts = "num_experts_per_tok" in path.read_text()
            assert kernels == {"linear", "attention", *["moe"] * has_experts}
            assert not [line for line in plan.uncovered if "unknown" in line or "left out:" in line]
            assert_tunable(plan)
