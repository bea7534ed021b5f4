"""Serves the named checkpoints in the real vLLM, and prints what was found as a line of JSON.

On a GPU it runs under vLLM's defaults: torch.compile and CUDA graphs.
"""

import json
import os
import sys
import tempfile
from importlib.metadata import version
from unittest.mock import patch

import torch
from quantized_checkpoints import FORMATS, compressed, write

PROMPTS = [list(range(3, 21)), [5, 9, 2]] if torch.cuda.is_available() else [[5, 9, 2]]
ACT_ORDER = compressed(
    "pack-quantized", type="int", strategy="group", group_size=128, actorder="group"
)
ON_GPU = torch.cuda.is_available()
OPTIONS = {
    "skip_tokenizer_init": True, "max_model_len": 64, "max_num_seqs": 2, "block_size": 16,
    "kv_cache_memory_bytes": 2**21, "max_logprobs": 128,
}  # fmt: skip
if ON_GPU:
    OPTIONS |= {"gpu_memory_utilization": 0.03, "max_num_batched_tokens": 64}
else:
    if version("vllm").startswith("0.24"):  # whose newer runner does not start on a CPU
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    OPTIONS |= {"max_num_seqs": 1, "max_num_batched_tokens": 4}
    OPTIONS |= {"enforce_eager": True, "compilation_config": {"mode": 0, "custom_ops": ["none"]}}
if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
    OPTIONS |= {"tensor_parallel_size": ranks, "distributed_executor_backend": "external_launcher"}


def serve(name):
    from vllm import LLM, ModelRegistry, SamplingParams
    from vllm.plugins import load_general_plugins

    with tempfile.TemporaryDirectory() as folder:
        twin = write(name, folder)
        # Given the class, vLLM starts no process to inspect it.
        load_general_plugins()
        model = type(twin).__name__
        ModelRegistry.register_model(model, ModelRegistry.models[model].load_model_cls())
        engine = LLM(folder, dtype="bfloat16" if name == "gpt_oss" else "float16", **OPTIONS)
    sampling = SamplingParams(
        temperature=0, max_tokens=2, logprobs=128, detokenize=False, ignore_eos=True
    )
    worst = 0
    for result in engine.generate([{"prompt_token_ids": each} for each in PROMPTS], sampling):
        (answer,), given = result.outputs, result.prompt_token_ids
        logits = twin(torch.tensor([[*given, *answer.token_ids]])).logits[0, len(given) - 1 : -1]
        found = torch.tensor([[step[i].logprob for i in range(128)] for step in answer.logprobs])
        error = (found - logits.log_softmax(-1)).norm() / (logits - logits.mean()).norm()
        worst = max(worst, error.nan_to_num(1e9).item())
    (layers,) = engine.apply_model(describe)
    found = {"error": worst, **layers}
    if name in ("gptq", "fp8_tensor") and not ON_GPU:
        (found["compiled"],) = engine.apply_model(compile_projection)
    return found


def describe(model):
    """The schemes that tuner serves, and the bytes of those layers that are not packed weights."""
    from tuner.integrations.engines.served import declared

    quants, stray = set(), 0
    for layer in model.modules():
        if hasattr(layer, "quant_method") and (served := declared(layer)):
            (call,) = served.calls_at(1)
            quant = served.tunable.shape_of(call)["quant"]
            quants.add(f"{served.part} {quant}")
            if quant != "none" and "fp8" not in quant:
                held = [w for name, w in layer.named_parameters() if "bias" not in name]
                packed = [
                    call.operands[name] for name in ("w", "w1", "w2") if name in call.operands
                ]
                stray += sum(w.nbytes for w in held) - sum(4 * w.span for w in packed)
    return {"quants": sorted(quants - {"linear none"}), "stray": stray}


def compile_projection(model):
    """Whether one graph, for any number of rows, calls tuner's operator and agrees with eager."""
    layer, graphs = model.model.layers[0].self_attn.qkv_proj, []

    def keep(graph, _inputs):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(layer, backend=keep, fullgraph=True)
    for x in torch.randn(7, 128).half().split(4):
        torch._dynamo.mark_dynamic(x := x.clone(), 0)
        assert torch.equal(compiled(x)[0], layer(x)[0])
    return ["tuner.linear" in graph for graph in graphs]


def choices():
    """Who gets a layer that tuner cannot serve, or is not forced to. An engine must have run."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.linear import ReplicatedLinear
    from vllm.model_executor.layers.quantization import get_quantization_config

    from tuner.integrations.engines.fallback import problem_of
    from tuner.integrations.vllm import ENGINE

    def chosen(name, method, k=256, **changes):
        config = get_quantization_config(method).from_config(FORMATS[name][0] | changes)
        config.modules_in_block_to_quantize = ["proj"]
        try:
            with set_current_vllm_config(VllmConfig()), torch.device("cuda" if ON_GPU else "cpu"):
                layer = ReplicatedLinear(k, 256, False, False, torch.float16, config, "proj")
        except (KeyError, ValueError):  # the interpreter's platform has few of vLLM's kernels
            return "vllm"
        return problem_of(layer) or type(layer.quant_method).__name__

    found = {
        "eight_bits": chosen("gptq", "auto_gptq", bits=8),
        "act_order": chosen("compressed", "compressed-tensors", **ACT_ORDER),
        "small_groups": chosen("awq", "auto_awq", group_size=16),
        "large_groups": chosen("awq", "auto_awq", group_size=256),
    }
    with patch.dict(vars(ENGINE), forced=frozenset()):
        found["unforced_awq"] = chosen("awq", "auto_awq")
        found["unforced_gptq"] = chosen("gptq", "auto_gptq")
        found["unforced_nvfp4"] = chosen("modelopt", "modelopt_fp4")
    return found


if __name__ == "__main__":
    with torch.no_grad():
        found = {name: choices() if name == "choices" else serve(name) for name in sys.argv[1:]}
    print("\nFOUND", json.dumps(found), flush=True)
