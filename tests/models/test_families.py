"""Models that transformers builds, split over ranks. The sizes follow vLLM's layers."""

import json
from pathlib import Path

import pytest
from models.plans import HYBRID, MLA, MOE, SHARED_CONFIGS, TOWER, assert_tunable, layers, sizes

from tuner.models import plan_model, standard

pytestmark = pytest.mark.slow

HEADS = "heads kv_heads head_dim page window"


def linears(plan):
    found = (launch for launch in plan.launches if launch.tunable.name == "linear")
    return {layer: sizes(plan, layer) for launch in found for layer in launch.layers}


def marked(plan):
    return {layer for launch in plan.launches if launch.problem for layer in launch.layers}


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
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 4}, {0, 128}),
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
    assert sizes(plan_model(model(**HYBRID), draft_tokens=2), "attention", "page") == {(560,)}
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


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"sliding_window": 64},
        {"model_type": "qwen2", "sliding_window": 64},
        {"model_type": "qwen3", "head_dim": 64},
        {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
        MOE | {"decoder_sparse_step": 2, "mlp_only_layers": [1]},
    ],
)
def test_standard_models_get_the_plan_that_transformers_gives(model, monkeypatch, changes):
    direct = plan_model(model(**changes), tp=2)
    monkeypatch.setattr(standard, "_EXACT", {})
    built = plan_model(model(**changes), tp=2)
    assert linears(built) == linears(direct)
    assert built.shapes == direct.shapes


def test_transformers_supplies_the_fields_that_a_config_omits(tmp_path):
    text = {"hidden_size": 2560, "num_hidden_layers": 6, "sliding_window": 1024}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    plan = plan_model(str(tmp_path))
    assert sizes(plan, "attention", HEADS) == {(8, 4, 256, 16, 0)}
    assert sizes(plan, "sliding attention", HEADS) == {(8, 4, 256, 16, 1024)}
    assert marked(plan) == {"attention", "sliding attention"}


def test_gemma4s_global_layers_have_heads_and_pages_of_their_own(model):
    path = model(
        model_type="gemma4_text", head_dim=256, global_head_dim=512, num_global_key_value_heads=2,
        attention_k_eq_v=True, sliding_window=1024, enable_moe_block=True, num_experts=128,
        top_k_experts=8, moe_intermediate_size=704, hidden_size_per_layer_input=0,
    )  # fmt: skip
    plan = plan_model(path, tp=2)
    assert sizes(plan, "attention", HEADS) == {(16, 1, 512, 32, 0)}
    assert sizes(plan, "sliding attention", HEADS) == {(16, 4, 256, 16, 1024)}
    assert sizes(plan, "qkv_proj") == {(18 * 512, 4096), (24 * 256, 4096)}
    assert sizes(plan, "down_proj") == {(4096, 7168)}
    assert sizes(plan, "experts", "experts n top_k activation") == {(128, 352, 8, "gelu_tanh")}
    assert plan.uncovered == []


def test_deepseek_v4_splits_only_its_heads_and_output_groups(model):
    stored = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    path = model(
        model_type="deepseek_v4", num_attention_heads=64, num_key_value_heads=1,
        intermediate_size=2048, num_hidden_layers=2, compress_ratios=[0, 4], expert_dtype="fp4",
        quantization_config=stored,
    )  # fmt: skip
    plan = plan_model(path, tp=8)
    assert {
        "fused_wqa_wkv": {(1536, 4096)},
        "q_b_proj": {(4096, 1024)},
        "o_a_proj": {(1024, 4096)},
        "o_b_proj": {(4096, 1024)},
        "compressor fused_wkv_wgate": {(2048, 4096)},
        "indexer q_b_proj": {(8192, 1024)},
    }.items() <= linears(plan).items()
    assert layers(plan) - marked(plan) == {"router", "lm_head", "indexer weights_proj"}


def test_sparse_attention_is_named_and_its_indexer_is_on_every_rank(model):
    plan = plan_model(model(**MLA | {"model_type": "glm_moe_dsa", "num_key_value_heads": 32}), tp=4)
    assert sizes(plan, "indexer wq_b") == {(32 * 128, 1536)}
    assert sizes(plan, "indexer wk_weights_proj") == {(128 + 32, 4096)}
    assert "sparse attention of 8 layers" in plan.uncovered[0]
    assert all(tunable.name != "attention" for tunable, _ in plan.shapes)


@pytest.mark.parametrize(("tp", "in_proj", "page"), [(1, 10304, 528), (16, 772, 272)])
def test_nemotron_h_copies_mambas_groups_and_has_ungated_experts(model, tp, in_proj, page):
    path = model(
        model_type="nemotron_h", hybrid_override_pattern="ME*-MEM*", mamba_num_heads=64,
        moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712,
        head_dim=128,
    )  # fmt: skip
    plan = plan_model(path, tp=tp)
    assert sizes(plan, "in_proj") == {(in_proj, 4096)}
    assert sizes(plan, "attention", "page") == {(page,)}
    assert sizes(plan, "experts", "n activation") == {(1856 // tp, "relu2_no_mul")}


def test_kimi_k3_has_layers_that_kimi_linear_lacks(model):
    kimi = MLA | {"model_type": "kimi_linear", "num_key_value_heads": 32}
    linear = linears(plan_model(model(**kimi), tp=2))
    assert (linear["q_proj"], linear["g_b_proj"]) == ({(2048, 4096)}, {(2048, 128)})
    k3 = {
        "linear_attn_config": {"use_full_rank_gate": True},
        "mla_use_output_gate": True,
        "routed_expert_hidden_size": 512,
    }
    plan = plan_model(model(**kimi, **k3), tp=4)
    assert sizes(plan, "in_proj_qkvgfab") == {(4 * 1024 + 128 + 16, 4096)}
    assert sizes(plan, "fused_qkv_a_g_proj") == {(2112 + 1024, 4096)}
    assert sizes(plan, "f_b_proj") == {(1024, 128)}
    assert sizes(plan, "routed_expert_up_proj") == {(4096, 512)}
    assert sizes(plan, "experts", "n k") == {(256, 512)}


def test_a_layer_whose_split_is_not_known_is_named(model):
    path = model(model_type="rwkv", attention_hidden_size=4096)
    assert "receptance" in layers(plan_model(path))
    assert "receptance" not in layers(plan := plan_model(path, tp=2))
    assert "attention.receptance" in " ".join(plan.uncovered)


def test_sizes_that_only_a_checkpoints_own_code_reads_are_named(model):
    (sentence,) = plan_model(model(model_type="mistral", adapter_rank=64)).uncovered
    assert "does not read adapter_rank" in sentence


def test_an_unknown_type_follows_its_class_or_says_that_it_is_a_guess(model):
    known = plan_model(model(**MLA))
    renamed = MLA | {"model_type": "novel"}
    assert plan_model(model(**renamed, architectures=["DeepseekV3ForCausalLM"])) == known
    guess = plan_model(model(**renamed))
    assert linears(guess) == linears(known)
    assert "'novel' is unknown" in guess.uncovered[0]


@pytest.mark.parametrize("path", SHARED_CONFIGS, ids=lambda path: path.stem)
def test_real_configs(path):
    for tp in (1, 2):
        plan = plan_model(str(path), tp=tp, max_num_batched_tokens=64)
        assert plan.shapes
        assert not [line for line in plan.uncovered if "unknown" in line or "not known" in line]
        assert_tunable(plan)
