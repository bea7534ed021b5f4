"""Which of vLLM's kernels tuner's replace, and what that does to vLLM's compile cache."""

import json

import pytest
from integrations.vllm.test_vllm import MIXTRAL, server  # noqa: F401


@pytest.mark.slow
def test_only_a_part_that_is_named_replaces_an_unmeasured_kernel(site):
    code = """
        from tuner.integrations.engines.incumbent import replaces, verdicts
        from tuner.integrations.vllm import ENGINE
        print(replaces(ENGINE, "moe", "AiterExperts"), *verdicts())
    """
    assert "False moe: AiterExperts stays" in site.python(code, TUNER_VLLM="kernels").stdout
    forced = "True moe: tuner's kernel replaces AiterExperts: TUNER_VLLM names moe\n"
    assert site.python(code, TUNER_VLLM="moe").stdout == forced


@pytest.mark.slow
def test_vllm_is_not_asked_for_mla_that_is_forced_and_may_have_none(site):
    code = """
        from unittest.mock import Mock, patch
        from tuner.integrations.vllm import ENGINE
        from tuner.integrations.vllm.mla_selection import _choose

        stock = Mock()
        stock.return_value.is_available.side_effect = ImportError
        print(_choose(stock, lambda: "ours"), stock.called)
        with patch.dict(vars(ENGINE), forced=()):
            print(_choose(stock, lambda: "ours"), stock.called)
    """
    assert site.python(code, TUNER_VLLM="attention").stdout == "ours False\nours True\n"


@pytest.mark.slow
def test_only_4_bit_kernels_that_were_measured_to_be_slower_are_replaced_unasked(site):
    code = """
        import sys, types
        sys.modules["vllm"] = types.SimpleNamespace(envs=None)
        from tuner.integrations.vllm.checkpoints import GPT_OSS, awq, gptq
        from tuner.integrations.vllm.quantized import _replaces
        for name in ("TritonW4A16", "RDNA3W4A16", "Machete", "Marlin", "Humming"):
            if _replaces("linear", f"{name}LinearKernel", gptq(128), 256, 256):
                print(name)
        for name, (part, theirs, form, n) in {
            "experts": ("moe", "MarlinExperts", gptq(128), 128),
            "experts with zeros": ("moe", "MarlinExperts", awq(128), 128),
            "experts by channel": ("moe", "MarlinExperts", gptq(None), 256),
            "zeros on Triton": ("linear", "TritonW4A16LinearKernel", awq(128), 256),
            "unmeasured peer": ("moe", "MarlinExperts", GPT_OSS, 128),
            "zeros": ("linear", "MarlinLinearKernel", awq(128), 256),
            "portable experts": ("moe", "MarlinExperts", gptq(None), 128),
            "portable linear": ("linear", "MarlinLinearKernel", gptq(128), 100),
        }.items():
            if _replaces(part, theirs, form, n, 256):
                print(name)
    """
    assert site.python(code, TUNER_VLLM="kernels").stdout.splitlines() == [
        "TritonW4A16", "Machete", "Marlin",
        "experts", "experts with zeros", "experts by channel", "zeros on Triton",
    ]  # fmt: skip


@pytest.mark.slow
def test_a_compiled_graph_is_reused_only_where_the_same_code_serves_each_layer(
    server,  # noqa: F811
    tmp_path,
):
    named = {"architectures": ["MixtralForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL | named))
    code = """
        import os
        from types import SimpleNamespace
        from unittest.mock import patch
        import torch
        from vllm.compilation.caching import aot_compile_hash_factors
        from vllm.config import ModelConfig, VllmConfig
        from scenarios import register
        from tuner.integrations.vllm import checkpoints, layers, packed

        register("MixtralForCausalLM")
        model = ModelConfig(os.environ["MODEL"], skip_tokenizer_init=True, enforce_eager=True)

        def ours():
            layer = torch.nn.Module()
            method = packed.TunerPackedLinearMethod(checkpoints.gptq(128), 64, 128)
            method.create_weights(layer, 128, [64], 128, 64, torch.half, weight_loader=None)
            method.process_weights_after_loading(layer)
            layer.quant_method = method
            return layers.Found("linear", layer, layers.declared(layer), None, 1)

        def theirs():
            return layers.Found("linear", SimpleNamespace(quant_method=0), "Marlin's", None, 1)

        def key(*makers):
            layers.separate_compile_cache(config := VllmConfig(model_config=model))
            of_decoder = config.with_hf_config(model.hf_config)  # as a multimodal model makes it
            layers.fix_graph([make() for make in makers], config)
            assert of_decoder.additional_config == config.additional_config
            return str(aot_compile_hash_factors(of_decoder))

        with (
            patch("vllm.model_executor.parameter.get_tensor_model_parallel_rank", lambda: 0),
            patch("vllm.model_executor.parameter.get_tensor_model_parallel_world_size", lambda: 1),
        ):
            keys = [key(ours, ours), key(ours, theirs), key(theirs, ours), key(theirs, theirs)]
            again = key(ours, ours)
            with patch.object(layers, "source_digest", lambda _: "of another release"):
                keys.append(key(ours, ours))
        print("FOUND", len(set(keys)), again == keys[0])
    """
    assert "FOUND 5 True" in server.python(code, TUNER_VLLM="kernels", MODEL=str(tmp_path)).stdout
