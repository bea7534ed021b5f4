"""Serves the named checkpoints in the real vLLM, and prints what was found as a line of JSON.

On a GPU it runs under vLLM's defaults: torch.compile and CUDA graphs.

`pretrained` is run by hand: it quantizes the model that TUNER_TEST_MODEL names, whole or its first
TUNER_TEST_LAYERS. The environment is that of `start` in test_quantized.py.
"""

import json
import os
import re
import sys
import tempfile
from contextlib import nullcontext
from importlib.metadata import version
from pkgutil import resolve_name
from unittest.mock import Mock, patch

import torch
from quantized_checkpoints import FORMATS, compressed, write
from scenarios import register

PROMPTS = [list(range(3, 21)), [5, 9, 2]] if torch.cuda.is_available() else [[5, 9, 2]]
ACT_ORDER = compressed(
    "pack-quantized", type="int", strategy="group", group_size=128, actorder="group"
)
ON_GPU = torch.cuda.is_available()
OPTIONS = {
    "skip_tokenizer_init": True, "block_size": 16, "kv_cache_memory_bytes": 2**21,
    "max_logprobs": 128,
}  # fmt: skip
if ON_GPU:
    OPTIONS |= {"max_model_len": 128, "max_num_seqs": 2, "max_num_batched_tokens": 64}
    OPTIONS |= {"gpu_memory_utilization": 0.03}
else:
    OPTIONS |= {"max_model_len": 16, "max_num_seqs": 1, "max_num_batched_tokens": 4}
    OPTIONS |= {"enforce_eager": True, "compilation_config": {"mode": 0, "custom_ops": ["none"]}}
    if version("vllm").startswith("0.24"):  # whose newer runner does not start on a CPU
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
    OPTIONS |= {"tensor_parallel_size": ranks, "distributed_executor_backend": "external_launcher"}


class Unpinned(torch.overrides.TorchFunctionMode):
    """vLLM pins the metadata of MLA's context, which only a GPU's driver can do."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return args[0] if func is torch.Tensor.pin_memory else func(*args, **kwargs)


def generate(engine, twin, prompts):
    """The largest relative error of the logits."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=2, logprobs=128, detokenize=False, ignore_eos=True
    )
    worst = 0
    for result in engine.generate([{"prompt_token_ids": each} for each in prompts], sampling):
        (answer,), given = result.outputs, result.prompt_token_ids
        logits = twin(torch.tensor([[*given, *answer.token_ids]])).logits[0, len(given) - 1 : -1]
        found = torch.tensor([[step[i].logprob for i in range(128)] for step in answer.logprobs])
        error = (found - logits.log_softmax(-1)).norm() / (logits - logits.mean()).norm()
        worst = max(worst, error.nan_to_num(1e9).item())
    return worst


def serve(name, ask=None):
    from vllm import LLM

    if name == "mla":
        limits = short_prompt_limits()
        count_as_decodes(32 if ON_GPU else 2)
    with tempfile.TemporaryDirectory() as folder:
        twin = write(name, folder)
        register(type(twin).__name__)
        engine = LLM(
            folder, dtype="bfloat16" if name == "gpt_oss" else "float16",
            enable_expert_parallel=ranks > 1 and name == "modelopt", **OPTIONS,
        )  # fmt: skip
    # MLA's prompt is longer than a step and a decode, so that it has a context to merge.
    prompts = [*PROMPTS, list(range(3, 103 if ON_GPU else 12))] if name == "mla" else PROMPTS
    with nullcontext() if ON_GPU or name != "mla" else Unpinned():
        worst = generate(engine, twin, prompts)
    (layers,) = engine.apply_model(describe)
    found = {"error": worst, **layers, "answers": ask and engine.collective_rpc(ask)}
    if name in ("gptq", "fp8_tensor") and not ON_GPU:
        (found["compiled"],) = engine.apply_model(compile_projection)
    if name == "mla":
        found |= engine.apply_model(attention_calls)[0] | {"short_prompts": limits}
        engine.apply_model(give_up_mla)
        with nullcontext() if ON_GPU else Unpinned():
            found["fallen_back"] = generate(engine, twin, [[9, 4], [*range(30, 36)]])
    return found


def give_up_mla(model):
    from tuner.integrations.engines.fallback import problem_of, set_problem

    for impl in (layer.self_attn.mla_attn.mla_attn.impl for layer in model.model.layers):
        assert not problem_of(impl)
        set_problem(impl, "it broke")


def short_prompt_limits():
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from tuner import Target
    from tuner.integrations.vllm import mla

    cases = ("sm_90:132", "auto"), ("sm_90:132", "fp8"), ("gfx942:304", "auto")
    with patch.object(mla, "target_of", Target.parse):
        return [
            mla.longest_decode(Mock(cache_config=Mock(cache_dtype=cache)), target)
            for target, cache in cases
        ]


def count_as_decodes(queries):
    """Or none of these tiny prompts would be expanded to whole heads."""
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from tuner.integrations.vllm import mla

    mla.longest_decode = lambda *_: queries


def declined():
    """fp8 experts with static scales at sizes that vLLM's kernel keeps. It must not synchronize."""
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    from tuner.integrations.vllm.experts import TritonExperts, TunerExperts

    stock = TunerExperts.apply

    def apply(*args, **kwargs):
        with patch.object(torch.Tensor, "__bool__", side_effect=RuntimeError("read on the host")):
            return stock(*args, **kwargs)

    graphs = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
    with (
        patch.multiple(TunerExperts, apply=apply, _is_ours=lambda *_: False),
        patch.object(TritonExperts, "_supports_quant_scheme", return_value=True),
        patch.dict(OPTIONS, graphs if ON_GPU else {}),
    ):
        return serve("static_experts")


def attention_calls(model):
    """MLA's calls, and whether each was foretold, by [causal, has a log-sum-exp, is paged]."""
    from tuner.integrations.engines.served import declared
    from tuner.models.serving import Serving

    served = declared(model.model.layers[0].self_attn.mla_attn.mla_attn.impl)
    sizes = (OPTIONS[name] for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens"))
    batches = Serving(1, False, *sizes, 16, 0, "", "", False).every_kind_of_batch()

    def kind(call):
        flags = call.options["causal"], call.options["return_softmax_lse"], call.options["v_in_k"]
        bucket = served.tunable.bucket(served.tunable.shape_of(call))
        return flags, str(bucket), [call.operands[name].strides for name in "qkv"]

    told = [call for batch in batches for call in served.calls_at(batch)]
    made = [each._call for each in served.tunable.operator.bindings.values()]
    made = [call for call in made if call.operands["q"].strides[1] > 128]  # not other models'
    known = list(map(kind, told))
    return {
        "kinds": sorted({(*each[0], each in known) for each in map(kind, made)}),
        "parts": sorted({"q_v" in call.operands for call in made if call.options["v_in_k"]}),
        "calls": {
            name: [("attention", call.to_json()) for call in calls]
            for name, calls in (("forecast", told), ("made", made))
        },
    }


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
    return [bool(re.search(r"tuner[._]\w*linear", graph)) for graph in graphs]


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
    found = {}
    for name in sys.argv[1:]:
        with torch.no_grad():
            if ":" in name:  # one of another module
                found[name] = resolve_name(name)()
            else:
                found[name] = globals()[name]() if name in ("choices", "declined") else serve(name)
        print("\nDONE", name, str(found[name])[:500], flush=True)
    print("\nFOUND", json.dumps(found), flush=True)
