"""Tiny checkpoints in each format's layout on disk, and their dequantized twins in transformers."""

import json
import os
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from support.packed import checkpoint, dequantized
from transformers import AutoConfig, AutoModelForCausalLM

# Every token takes every expert, so that no rounding can change a route.
SIZES = {
    "vocab_size": 128, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 128, "num_experts_per_tok": 2,
    "initializer_range": 0.1, "tie_word_embeddings": False,
}  # fmt: skip
QWEN = {"num_experts": 2, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 256}
DENSE = {"intermediate_size": 256, "num_key_value_heads": 4}  # so that no block spans projections
MLA = {
    "intermediate_size": 64, "first_k_dense_replace": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "q_lora_rank": None, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128, "v_head_dim": 128, "n_routed_experts": 2,
}  # fmt: skip
# Marlin takes no such width, so vLLM turns to its Triton kernel, as it does for any on ROCm.
NARROW = {"hidden_size": 64, "num_attention_heads": 2, "num_experts": 2, "head_dim": 32}
GPT_OSS = {
    "num_local_experts": 2, "intermediate_size": 96, "head_dim": 64, "sliding_window": 16,
    "layer_types": ["sliding_attention"], "max_position_embeddings": 131072,
}  # fmt: skip
UNQUANTIZED = ["lm_head", "model.layers.0.mlp.gate", "model.layers.0.mlp.shared_expert_gate"]
AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]  # the column that each nibble of a word holds


def words(values, order=range(8)):
    """Eight neighbours along the last axis in each int32."""
    eights = values.long().unflatten(-1, (-1, 8))
    return sum(eights[..., column] << 4 * i for i, column in enumerate(order)).int().contiguous()


def random_int4(quant, has_zeros, n, k):
    """Codes [n, k], scales and zeros [n, groups], and the weights."""
    given = checkpoint(quant, has_zeros, n, k, dtype=torch.bfloat16, device="cpu")
    if has_zeros:
        given["zeros"] %= 16
    codes = torch.stack([given["codes"] & 15, given["codes"] >> 4], -1).flatten(-2)
    return codes, given["scales"].half(), given.get("zeros"), dequantized(**given)


def gptq(quant, n, k):
    codes, scales, _, weights = random_int4(quant, False, n, k)
    groups = scales.shape[1]
    return weights, {
        "qweight": words(codes).T, "scales": scales.T, "qzeros": words(torch.full((groups, n), 7)),
        "g_idx": torch.arange(k).int() // (k // groups),
    }  # fmt: skip


def awq(quant, n, k):
    return as_awq(*random_int4(quant, True, n, k))


def rounded_awq(matrix, group):
    """Each group's range, with 0 in it, is spread over the 16 codes."""
    groups = matrix.unflatten(1, (-1, group))
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-4).bfloat16().float()  # exact in fp16 too
    zeros = (-low / scales).round().clamp(0, 15)
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    weights = ((codes - zeros) * scales).flatten(1)
    assert (weights - matrix).norm() < 0.2 * matrix.norm()
    return as_awq(codes.flatten(1), scales[..., 0].half(), zeros[..., 0], weights)


def as_awq(codes, scales, zeros, weights):
    qweight, qzeros = words(codes.T, AWQ_COLUMNS), words(zeros.T, AWQ_COLUMNS)
    return weights, {"qweight": qweight, "scales": scales.T, "qzeros": qzeros}


def compressed_int4(quant, has_zeros, n, k):
    codes, scales, zeros, weights = random_int4(quant, has_zeros, n, k)
    stored = {"weight_packed": words(codes), "weight_scale": scales}
    stored["weight_shape"] = torch.tensor([n, k])
    return weights, stored | ({"weight_zero_point": words(zeros.T).T} if has_zeros else {})


def compressed_mxfp4(n, k):
    given = checkpoint("mxfp4", False, n, k, device="cpu")
    return dequantized(**given), {"weight_packed": given["codes"], "weight_scale": given["scales"]}


def nvfp4(is_modelopt, n, k):
    """Global scales differ, by powers of two so that fused projections lose nothing."""
    given = checkpoint("nvfp4", False, n, k, device="cpu")
    given["global_scale"] = factor = 0.003 * 2.0 ** torch.randint(3, ())
    codes, scales, one = given["codes"], given["scales"], torch.ones(())
    if is_modelopt:
        stored = {"weight": codes, "weight_scale_2": factor, "input_scale": one}
    else:
        stored = {"weight_packed": codes, "weight_global_scale": 1 / factor[None]}
        stored["input_global_scale"] = one[None]
    return dequantized(**given), stored | {"weight_scale": scales}


def fp8(scheme, n, k):
    """Fused projections share a scale per tensor, or vLLM would round their weights again."""
    shape = {"tensor": (), "channel": (n, 1), "block": (-(-n // 128), k // 128)}[scheme]
    scales = torch.exp2(2 * torch.rand(shape) if shape else torch.ones(())) / (4 * k**0.5)
    values = torch.randn(n, k).to(torch.float8_e4m3fn)
    if scheme == "block":
        weights = values.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n]
        return weights, {"weight": values, "weight_scale_inv": scales}
    static = {"input_scale": torch.tensor(0.05)} if scheme == "tensor" else {}
    return values.float() * scales, {"weight": values, "weight_scale": scales, **static}


def compressed(layout, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "symmetric": True} | weights}
    return {
        "quant_method": "compressed-tensors", "format": layout, "ignore": UNQUANTIZED,
        "config_groups": {"group_0": group | {"input_activations": activations}},
    }  # fmt: skip


_GPTQ = {"quant_method": "gptq", "bits": 4, "desc_act": False, "sym": True}
_INT4 = partial(compressed, "pack-quantized", type="int")
_NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_TOKENS = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
FORMATS = {
    "gptq": (_GPTQ | {"group_size": 128}, partial(gptq, "int4_g128")),
    "gptq_channel": (_GPTQ | {"group_size": -1}, partial(gptq, "int4_channel")),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
        partial(awq, "int4_g128"),
    ),
    "awq_experts": (
        {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
        | {"modules_to_not_convert": ["self_attn", "mlp.gate"]},
        partial(awq, "int4_g32"),
    ),
    "compressed": (
        _INT4(strategy="group", group_size=32, actorder="weight"),
        partial(compressed_int4, "int4_g32", False),
    ),
    "compressed_zeros": (
        _INT4(strategy="channel", symmetric=False), partial(compressed_int4, "int4_channel", True),
    ),
    "compressed_mxfp4": (
        compressed("mxfp4-pack-quantized", type="float", strategy="group", group_size=32),
        compressed_mxfp4,
    ),
    "compressed_nvfp4": (
        compressed("nvfp4-pack-quantized", _NVFP4 | {"dynamic": "local"}, **_NVFP4),
        partial(nvfp4, False),
    ),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": UNQUANTIZED[1:]},
        partial(nvfp4, True),
    ),
    "mla": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, partial(nvfp4, True)),
    "fp8_tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, partial(fp8, "tensor")),
    "static_experts": (
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": UNQUANTIZED},
        partial(fp8, "tensor"),
    ),
    "fp8_channel": (
        compressed("float-quantized", _TOKENS, type="float", num_bits=8, strategy="channel"),
        partial(fp8, "channel"),
    ),
    "fp8_block": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        partial(fp8, "block"),
    ),
}  # fmt: skip


def write(name, folder):
    """Returns the twin."""
    if name == "pretrained":
        return _write_pretrained(folder)
    torch.manual_seed(0)
    kinds = {"gpt_oss": ("gpt_oss", GPT_OSS), "fp8": ("qwen2", DENSE), "mla": ("deepseek_v3", MLA)}
    kinds["awq_experts"] = ("qwen3_moe", NARROW | {"moe_intermediate_size": 32})
    kind, sizes = kinds.get("fp8" if "fp8" in name else name, ("qwen2_moe", QWEN))
    config = AutoConfig.for_model(kind, **SIZES | sizes)
    twin = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    state = twin.state_dict()
    for key, value in state.items():
        value.copy_((0.2 * torch.randn_like(value) if key.endswith("bias") else value).bfloat16())
    if name == "gpt_oss":
        settings, tensors = {"quant_method": "mxfp4"}, _gpt_oss_tensors(state)
    else:
        settings, draw = FORMATS[name]
        tensors = _tensors_by_projection(state, lambda matrix: draw(*matrix.shape), settings)
    return _save(twin, tensors, settings, folder)


def _write_pretrained(folder):
    """The first tokens of TUNER_TEST_MODEL, and its first layers if TUNER_TEST_LAYERS says so."""
    layers = os.environ.get("TUNER_TEST_LAYERS")
    twin = AutoModelForCausalLM.from_pretrained(
        os.environ["TUNER_TEST_MODEL"], dtype=torch.float32, attn_implementation="eager",
        **({"num_hidden_layers": int(layers)} if layers else {}),
    ).eval()  # fmt: skip
    twin.resize_token_embeddings(SIZES["vocab_size"])
    settings = FORMATS["awq"][0] | {"group_size": 64}
    tensors = _tensors_by_projection(twin.state_dict(), partial(rounded_awq, group=64), settings)
    return _save(twin, tensors, settings, folder)


def _save(twin, tensors, settings, folder):
    tensors = {key: value.contiguous().clone() for key, value in tensors.items()}
    save_file(tensors, Path(folder, "model.safetensors"))
    described = twin.config.to_dict() | {"architectures": [type(twin).__name__]}
    Path(folder, "config.json").write_text(
        json.dumps(described | {"quantization_config": settings})
    )
    return twin


def _tensors_by_projection(state, quantize, settings):
    matrices, tensors, has_packed_head = {}, {}, "quant_algo" in settings
    for key, value in state.items():
        module, _, last = key.rpartition(".")
        if module.endswith(".experts"):
            parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
            for expert, both in enumerate(value):
                for part, matrix in zip(parts, both.chunk(len(parts)), strict=True):
                    matrices[f"{module}.{expert}.{part}"] = matrix
        elif any(part in module for part in settings.get("modules_to_not_convert", ())):
            tensors[key] = value.bfloat16()
        elif key.endswith(("_proj.weight", "_mqa.weight")) or (
            has_packed_head and module == "lm_head"
        ):
            matrices[module] = value
        else:
            tensors[key] = value.bfloat16()
    for module, matrix in matrices.items():
        weights, stored = quantize(matrix)
        matrix.copy_(weights)
        tensors |= {f"{module}.{name}": value for name, value in stored.items()}
    return tensors


def _gpt_oss_tensors(state):
    tensors = {}
    for key, value in state.items():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            given = checkpoint("mxfp4", False, *value.mT.shape, device="cpu")
            value.copy_(dequantized(**given).mT)
            tensors[f"{key}_blocks"] = given["codes"].unflatten(-1, (-1, 16))
            tensors[f"{key}_scales"] = given["scales"]
        else:
            tensors[key] = value.bfloat16()
    return tensors
