"""Speculative decoding on an fp8 cache, in a hybrid model and with MLA. They change vLLM for good.

Each tells its error against transformers, the keys that it met and `--tune` would not have tuned,
and the calls that it made beside those whose binaries its start would have loaded. It also names
vLLM's own kernels, by whether a request found their binary warm.
"""

import json
import sys
import tempfile
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
from quantized_checkpoints import MLA
from quantized_scenarios import OPTIONS, Unpinned, count_as_decodes, generate
from safetensors.torch import load_file, save_file
from scenarios import register
from specializations import launches
from transformers import AutoConfig, AutoModelForCausalLM
from triton.runtime import interpreter

from tuner.core import registry
from tuner.core.target import CPU

SIZES = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32,
    "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1,
    "num_experts_per_tok": 2, "max_position_embeddings": 512, "initializer_range": 0.1,
}  # fmt: skip
HYBRID = {
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 256,
    "linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_experts": 2,
    "shared_expert_intermediate_size": 32,
}  # fmt: skip
# They need vLLM's C++ operators or torchvision, and nothing here runs them.
UNIMPORTABLE = (
    "vllm.compilation.passes.pass_manager",
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    "transformers.models.qwen2_vl.video_processing_qwen2_vl",
    "transformers.models.qwen3_vl.video_processing_qwen3_vl",
)


def hybrid(folder):
    """As Qwen3.5-35B-A3B. Its draft model has a shorter context, and pages of twice the length."""
    from vllm import ModelRegistry
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

    kind = "qwen3_5_moe_text" if "Qwen3_5MoeForCausalLM" in ModelRegistry.models else "qwen3_next"
    twin = model(kind, HYBRID)
    # The interpreter cannot run vLLM's linear attention, so that adds nothing on either side.
    twin.model.layers[0].linear_attn.out_proj.weight.zero_()
    stock = QwenGatedDeltaNetAttention._forward_core

    def core(*args, core_attn_out, **kwargs):
        if kind == "qwen3_next":  # vLLM 0.24, whose launches are watched
            stock(*args, core_attn_out=core_attn_out, **kwargs)
        core_attn_out.zero_()

    QwenGatedDeltaNetAttention._forward_core = core
    twin.save_pretrained(folder)
    model("qwen3", {"head_dim": 128, "max_position_embeddings": 256}).save_pretrained(folder / "d")
    draft = {"method": "draft_model", "model": str(folder / "d"), "num_speculative_tokens": 2}
    options = {"block_size": 544, "max_model_len": 512, "kv_cache_memory_bytes": 2**23}
    if kind == "qwen3_next":
        allow_short_drafts()
    return serve(folder, twin, [[5, 9, 2], [7]], draft, **options)


def allow_short_drafts():
    """vLLM 0.24 holds the hybrid's state against the draft's context, and so refuses the pair."""
    from vllm.v1.spec_decode.draft_model import DraftModelProposer

    stock = DraftModelProposer._create_draft_vllm_config

    def create(proposer):
        with patch.object(proposer.vllm_config.cache_config, "mamba_block_size", None):
            return stock(proposer)

    DraftModelProposer._create_draft_vllm_config = create


def mla(folder):
    """With DeepSeek's MTP. The prompt's context comes in two chunks, of more rows than a step.

    Its last step has prompts without any context, and those come first.
    """
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

    sizes = MLA | {"kv_lora_rank": 256, "qk_nope_head_dim": 32, "v_head_dim": 32}
    sizes |= {"n_group": 1, "topk_group": 1, "num_hidden_layers": 2, "topk_method": "noaux_tc"}
    twin = model("deepseek_v3", sizes)
    twin.save_pretrained(folder)
    # The second layer becomes the drafter.
    del twin.model.layers[1]
    weights = load_file(folder / "model.safetensors")
    added = {f"{name}.weight": torch.ones(64) for name in ("enorm", "hnorm", "shared_head.norm")}
    added["eh_proj.weight"] = torch.randn(64, 128) / 10
    weights |= {f"model.layers.1.{name}": value for name, value in added.items()}
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    layers = {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config | layers))
    register("DeepSeekMTPModel")
    count_as_decodes(3)
    chunk = staticmethod(lambda _config: 32)
    older = "vllm.v1.worker.gpu_model_runner"
    reorder = patch(f"{older}.GPUModelRunner._may_reorder_batch", shortest_first)
    with (
        patch.object(MLACommonMetadataBuilder, "determine_chunked_prefill_workspace_size", chunk),
        reorder if find_spec(older) else nullcontext(),
    ):
        draft = {"method": "mtp", "num_speculative_tokens": 2}
        return serve(folder, twin, [[*range(3, 52)], [7], [8, 9, 2, 5]], draft, max_model_len=64)


def shortest_first(runner, step):
    """The order of vLLM's newer model runner."""
    batch = runner.input_batch
    for place, request in enumerate(sorted(batch.req_ids, key=step.num_scheduled_tokens.get)):
        if batch.req_id_to_index[request] != place:
            batch.swap_states(place, batch.req_id_to_index[request])


def model(kind, sizes):
    config = AutoConfig.for_model(kind, **SIZES | sizes)
    made = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    register(type(made).__name__)
    return made


def serve(folder, twin, prompts, draft, **options):
    from vllm import LLM, SamplingParams

    from tuner.integrations.engines.workload import Workload
    from tuner.integrations.vllm import layers
    from tuner.integrations.vllm.warm_up import WarmUp

    def forecast(worker):
        return list(Workload(layers.served(layers.layers_of(worker)), CPU).calls())

    def key(tunable, call):
        return f"{tunable.name} {tunable.bucket(tunable.shape_of(call))}"

    def tune(warm_up):
        tuned.update(key(*each) for each in forecast(warm_up._worker))

    def set_scales(model):
        for layer in (each for each in model.modules() if hasattr(each, "_k_scale")):
            layer._k_scale.fill_(0.125)
            layer._v_scale.fill_(0.5)

    tuned, tunables = set(), [registry.find(name) for name in ("attention", "moe", "linear")]
    options = OPTIONS | {"max_num_seqs": 3, "max_num_batched_tokens": 18} | options
    with patch.object(WarmUp, "tune", tune), launches() as at_start:
        engine = LLM(
            str(folder), dtype="float16", kv_cache_dtype="fp8", speculative_config=draft, **options
        )
    (told,) = engine.collective_rpc(forecast)
    engine.apply_model(set_scales)
    for tunable in tunables:
        tunable.operator.bindings.clear()
    with Unpinned(), launches() as in_requests:
        error = generate(engine, twin, prompts)
        # The head gets more rows than there are drafts, and the second prompt joins a decode.
        for prompt, logprobs in (([*range(60, 78)], 1), ([*range(80, 83)], None)):
            sampling = SamplingParams(
                top_k=3, max_tokens=2, prompt_logprobs=logprobs, detokenize=False, ignore_eos=True
            )
            engine.llm_engine.add_request(str(prompt), {"prompt_token_ids": prompt}, sampling)
            engine.llm_engine.step()
        while engine.llm_engine.has_unfinished_requests():
            engine.llm_engine.step()
    made = [(each, one._call) for each in tunables for one in each.operator.bindings.values()]
    paged = [call.operands["k"] for _, call in made if "block_table" in call.operands]
    return {
        "error": error,
        "misses": sorted({key(*each) for each in made} - tuned),
        "warm": sorted({name for name, _ in at_start & in_requests}),
        "late": sorted({name for name, _ in in_requests - at_start}),
        "at_start": sorted(name for name, _ in at_start),
        "pages": sorted({k.shape[1] for k in paged if k.dtype == "fp8"}),
        "calls": {
            name: [(tunable.name, call.to_json()) for tunable, call in calls]
            for name, calls in (("forecast", told), ("made", made))
        },
    }


def drafted():
    from vllm.v1.attention.ops import triton_reshape_and_cache_flash as writer

    sys.modules.update({name: MagicMock() for name in UNIMPORTABLE if name not in sys.modules})
    writer._is_supported_kv_cache_dtype = lambda _dtype: True
    convert = interpreter._implicit_cvt  # Triton 3.6's takes no bool
    interpreter._implicit_cvt = lambda value: convert(int(value) if type(value) is bool else value)
    found = {}
    for scenario in (hybrid, mla):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            found[scenario.__name__] = scenario(Path(folder))
    return found
