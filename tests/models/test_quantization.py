"""Each way in which checkpoints state their quantization."""

import json
from pathlib import Path

import pytest
from models.plans import MLA, MOE, TOWER, assert_tunable, layers, sizes

from tuner.core.errors import BadInput
from tuner.core.target import Target
from tuner.models import patterns, plan_model


def quants(plan):
    found = {
        layer: sizes(plan, layer, "quant") for layer in layers(plan) if "attention" not in layer
    }
    return {layer: " ".join(sorted(quant for (quant,) in each)) for layer, each in found.items()}


def quark(dtype="fp8_e4m3", **weight):
    return {"weight": {"dtype": dtype, **weight}, "input_tensors": {"dtype": dtype}}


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
        (compressed(strategy="channel") | {"ignore": ["re:.*mlp.gate$"]}, "fp8_channel"),
        ({"quant_algo": "FP8", "ignore": ["lm_head"]}, "fp8_tensor"),
        ({"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"}, "fp8_block"),
        (
            {"quant_method": "quark", "global_quant_config": quark(qscheme="per_channel")},
            "fp8_channel",
        ),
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
        ("model.layers.[0-7].self_attn*", {"none"}),
        ("*self_attn*", {"none"}),
        ("language_model.model.layers.?.attn.o_proj", {"none"}),
        ("re:(?!.*mlp)model[.]layers[.][0-9]{1,2}", {"none"}),
        ("model.self_attn", {"fp8_tensor"}),
        ("proj", {"fp8_tensor"}),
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


def weight_only(**weights):
    group = {"weights": {"type": "int", "num_bits": 4, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("stored", "quant"),
    [
        ({"quant_method": "awq", "bits": 4, "q_group_size": 64}, "int4_g64"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 256}, "int4_g128"),
        ({"quant_method": "gptq", "group_size": -1, "desc_act": True}, "int4_channel"),
        (weight_only(strategy="group", group_size=32, actorder="weight"), "int4_g32"),
        (weight_only(strategy="channel", group_size=-1), "int4_channel"),
        (weight_only(type="float", group_size=32), "mxfp4"),
        (compressed(num_bits=4, group_size=16), "nvfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
    ],
)
def test_four_bit_layers_are_planned_and_served_where_forced(model, stored, quant):
    path = model(**MOE, quantization_config=stored)
    plan = plan_model(path)
    spared = {"router": "none", "lm_head": "none"}
    assert quants(plan) == dict.fromkeys(("qkv_proj", "o_proj", "experts"), quant) | spared
    assert_tunable(plan)
    assert unserved(plan) == {"qkv_proj", "o_proj", "experts"}
    assert not plan.warnings(Target.parse("gfx90a:104"))
    assert unserved(plan_model(path, forced=["linear"])) == {"experts"}
    assert unserved(plan_model(path, forced=["moe"])) == {"qkv_proj", "o_proj"}
    on_amd = plan_model(path, targets=[Target.parse("gfx942:304")])
    assert bool(unserved(on_amd)) == (not quant.startswith(("nvfp4", "int4")))
    on_hopper = plan_model(path, targets=[Target.parse("sm_90:132")])
    assert ("experts" in unserved(on_hopper)) == (quant == "mxfp4")
    assert ("o_proj" in unserved(on_hopper)) == (quant == "mxfp4" or "awq" in stored.values())


def asymmetric_beside(**weights):
    stored = weight_only(group_size=128, symmetric=False)
    group = {"targets": ["o_proj"], "weights": {"type": "int", "num_bits": 4, **weights}}
    return stored | {"config_groups": stored["config_groups"] | {"group_1": group}}


@pytest.mark.parametrize(
    ("stored", "kept"),
    [
        ({"quant_method": "awq"}, {"qkv_proj", "o_proj"}),
        ({"quant_method": "awq_marlin"}, {"qkv_proj", "o_proj"}),
        (weight_only(group_size=128, symmetric=False), {"qkv_proj", "o_proj"}),
        (weight_only(group_size=128, symmetric=True), set()),
        (asymmetric_beside(type="float", group_size=16), {"qkv_proj"}),
        (asymmetric_beside(group_size=128), set()),
    ],
)
def test_linears_with_zero_points_are_served_on_hopper_only_if_forced(model, stored, kept):
    path, hopper = model(**MOE, quantization_config=stored), [Target.parse("sm_90:132")]
    plan = plan_model(path, targets=hopper)
    assert unserved(plan) == kept and all("zero points" in reason for reason in plan.unserved)
    assert not unserved(plan.on([Target.parse("gfx942:304")]))
    assert not unserved(plan_model(path, targets=hopper, forced=["linear"]))


def unserved(plan):
    return {layer for launch in plan.launches if launch.problem for layer in launch.layers}


@pytest.mark.slow
def test_mla_is_served_where_attention_is_forced(model):
    path = model(**MLA)
    assert unserved(plan_model(path)) >= {"MLA decode", "MLA prefill"}
    assert not unserved(plan_model(path, forced=["attention"]))


def test_tensor_parallelism_cuts_groups_of_int4(model):
    narrow = MOE | {"moe_intermediate_size": 384}
    path = model(**narrow, quantization_config={"quant_method": "gptq", "group_size": 128})
    found = [quants(plan_model(path, tp=tp)).get("experts") for tp in (1, 2, 4, 8)]
    assert found == ["int4_g128", "int4_g64", "int4_g32", None]
    assert "int4 in groups of 16" in plan_model(path, tp=8).uncovered[0]
    assert quants(plan_model(path, tp=8, expert_parallel=True))["experts"] == "int4_g128"


def test_each_rank_has_whole_groups_of_gpt_oss(model):
    stored = {"quant_method": "mxfp4"}
    path = model(model_type="gpt_oss", intermediate_size=2880, quantization_config=stored)
    plan = plan_model(path, tp=4, forced=["moe"])
    assert sizes(plan, "experts", "n quant") == {(736, "mxfp4")}
    assert quants(plan)["qkv_proj"] == "none"
    assert not unserved(plan)
    for target, kept in (("sm_90:132", set()), ("sm_80:108", {"experts"})):
        assert unserved(plan_model(path, targets=[Target.parse(target)])) == kept


def test_a_method_that_the_plugin_does_not_read_is_never_served(model):
    path = model(**MOE, quantization_config={"quant_method": "auto-round", "bits": 4})
    (reason,) = plan_model(path, forced=["linear", "moe"]).unserved
    assert "auto-round" in reason


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        ({"quant_method": "gptq", "bits": 3}, "int3"),
        ({"quant_method": "gptq", "desc_act": True}, "act-order"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 8}}}, "int8"),
        (weight_only(group_size=128, actorder="group"), "act-order"),
        (compressed(type="int", num_bits=4), "int4 (compressed-tensors)"),
    ],
)
def test_other_integer_layers_are_named_and_left_out(model, stored, name):
    plan = plan_model(model(**MOE, quantization_config=stored))
    assert layers(plan) - {"lm_head"} == {"attention", "router"}
    (sentence,) = plan.uncovered
    assert name in sentence
    assert "qkv_proj, o_proj, experts" in sentence


@pytest.mark.parametrize(
    "stored",
    [
        {
            "quant_method": "quark",
            "global_quant_config": quark("fp4", qscheme="per_group", group_size=32),
            "layer_quant_config": {"*self_attn*": quark(qscheme="per_tensor")},
            "exclude": ["re:.*down_proj"],
        },
        {
            "quant_method": "compressed-tensors",
            "config_groups": {
                "a": {
                    "weights": {"type": "float", "num_bits": 4, "group_size": 32},
                    "targets": ["Linear"],
                },
                "b": compressed()["config_groups"]["group_0"] | {"targets": ["re:.*[qkvo]_proj$"]},
            },
            "ignore": [f"model.layers.{block}.mlp.down_proj" for block in range(8)],
        },
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                f"model.layers.{block}.{name}": {"quant_algo": algorithm}
                for block in range(8)
                for name, algorithm in (("self_attn", "FP8"), ("mlp.up_proj", "MXFP4"))
            },
        },
    ],
    ids=["quark", "compressed-tensors", "modelopt"],
)
def test_each_layer_of_a_mixed_checkpoint_has_its_own_format(model, stored):
    plan = plan_model(model(quantization_config=stored))
    assert quants(plan) == {
        "qkv_proj": "fp8_tensor", "o_proj": "fp8_tensor", "down_proj": "none", "lm_head": "none",
        "gate_up_proj": "mxfp4",
    }  # fmt: skip


@pytest.mark.parametrize(
    "spared",
    [
        {"dynamic": {"-:.*block_sparse_moe.*": {}, "+:.*attn.*": {"bits": 8}}},
        {"extra_config": {"model.layers.*.mlp.experts": {"bits": 16}}},
        {"modules_to_not_convert": "block_sparse_moe.experts.0.w1"},
    ],
)
def test_experts_are_spared_under_the_checkpoints_own_names(model, spared):
    plan = plan_model(model(**MOE, quantization_config={"quant_method": "gptq", **spared}))
    assert (quants(plan)["experts"], quants(plan)["router"]) == ("none", "none")


def test_a_tower_is_spared_by_a_glob_or_by_a_config_that_is_the_text_models(model):
    stored = {"quant_method": "fp8", "ignore": ["model.vision_tower*"]}
    by_glob = plan_model(model(vision_config=TOWER, quantization_config=stored))
    text = json.loads(Path(model(quantization_config={"quant_method": "fp8"})).read_text())
    by_place = plan_model(model(vision_config=TOWER, text_config=text))
    assert quants(by_glob) == quants(by_place)
    assert (quants(by_glob)["vision attn.qkv"], quants(by_glob)["o_proj"]) == ("none", "fp8_tensor")


def test_modelopts_side_file_gives_weights_and_cache(model, tmp_path):
    stated = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["*.o_proj"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    plan = plan_model(model())
    assert plan == plan_model(str(tmp_path))
    assert plan == plan_model(model(quantization_config={"quant_method": "modelopt"}))
    assert (quants(plan)["qkv_proj"], quants(plan)["o_proj"]) == ("fp8_tensor", "none")
    assert sizes(plan, "attention", "kv_dtype") == {("fp8",)}
    assert sizes(plan_model(model(), kv_cache_dtype="bf16"), "attention", "kv_dtype") == {("bf16",)}
    stated_twice = plan_model(model(quantization_config={"quant_method": "awq"}))
    assert quants(stated_twice)["o_proj"] == "int4_g128"


def test_other_side_files_and_damaged_ones(model, tmp_path):
    unnamed = plan_model(model(quantization_config={"quant_method": "modelopt"}))
    assert "does not name" in unnamed.uncovered[0]
    (tmp_path / "quantize_config.json").write_text('{"bits": 8}')
    assert "int8 (gptq)" in plan_model(model()).uncovered[0]
    (tmp_path / "quantize_config.json").write_text('{"bits"')
    with pytest.raises(BadInput, match=r"quantize_config\.json is not valid JSON"):
        plan_model(model())


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (["re:("], "is no regular expression"),
        (["re:((a{999}){999}){999}"], "too large"),
        ([f"*{index}*" for index in range(5000)], "too large"),
        ([r"re:(.|\w|\S)*\1(.|\w)*\2[!?]"], "take too long"),
    ],
    ids=["invalid", "unrolled", "many", "backtracking"],
)
def test_patterns_that_cannot_be_matched_are_refused(model, monkeypatch, entries, cause):
    monkeypatch.setattr(patterns, "MAX_MATCH_SECONDS", 0.2)
    monkeypatch.setattr(patterns, "_MAX_PATTERN_CHARS", 4096)
    with pytest.raises(BadInput, match=cause):
        plan_model(model(quantization_config={"quant_method": "fp8", "ignore": entries}))
