"""Configs to start from, and ways to read a plan."""

from pathlib import Path

from tuner.core.target import Target

_SHARED = Path(__file__).resolve().parents[3] / "shared/models"
SHARED_CONFIGS = [
    path for path in sorted(_SHARED.rglob("*.json")) if "quant_config" not in path.name
]

MOE = {
    "model_type": "qwen3_moe",
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1024,
}
MLA = MOE | {
    "model_type": "deepseek_v3",
    "n_routed_experts": 60,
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


def assert_tunable(plan):
    target = Target.parse("sm_90:132")
    for tunable, shape in plan.shapes:
        assert tunable.bucket(tunable.shape(shape)) == shape
        assert tunable.problem(tunable.default(shape, target), shape, target) is None
