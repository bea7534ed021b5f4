"""fp8 linears whose weights tuner's kernel shares with one of vLLM's."""

import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from quantized_scenarios import compile_projection, serve


@contextmanager
def with_vllms_kernels(
    block_kernel="TritonFp8BlockScaledMMKernel",
    channel_kernel="ChannelWiseTorchFP8ScaledMMLinearKernel",
):
    """The interpreter's platform has none. Yields who ran at which numbers of rows."""
    from vllm.model_executor.kernels import linear as kernels
    from vllm.platforms import current_platform

    from tuner.integrations.vllm import fp8_contest

    rows, platform = defaultdict(set), current_platform._enum

    def watched(who, function, x):
        return lambda *args, **kwargs: rows[who].add(len(args[x])) or function(*args, **kwargs)

    block = type(block_kernel, (kernels.TritonFp8BlockScaledMMKernel,), {})
    channel = type(channel_kernel, (kernels.ChannelWiseTorchFP8ScaledMMLinearKernel,), {})
    with (
        patch.dict(kernels._POSSIBLE_FP8_BLOCK_KERNELS, {platform: [block]}),
        patch.dict(kernels._POSSIBLE_FP8_KERNELS, {platform: [channel]}),
        patch.object(current_platform, "supports_fp8", lambda: True),
        patch.object(fp8_contest, "linear", watched("ours", fp8_contest.linear, 0)),
        patch.object(fp8_contest, "_run_theirs", watched("theirs", fp8_contest._run_theirs, 1)),
    ):
        yield rows


def raced():
    """Not forced. Tuner's kernel has won at one row in all layers but one, and later fails."""
    from tuner.integrations.engines import racing
    from tuner.integrations.vllm import ENGINE, fp8_contest

    def settle(workload):
        for _, contests in workload.contests():
            ours, theirs = (rival().float() for rival in contests[0].rivals_at(2))
            differences.append(((ours - theirs).norm() / theirs.norm()).item())
            for each in contests:
                each.raced[1] = each.label != "128 x 128"
        rows.clear()

    def ask(worker):
        found = {"rows": {who: sorted(sizes) for who, sizes in rows.items()}}
        model = worker.get_model()
        found |= {"compiled": compile_projection(model), "log": [log_of(worker)]}
        layer, x = model.model.layers[0].self_attn.qkv_proj, torch.randn(1, 128).half()
        ours = layer(x)[0].float()
        with patch.object(fp8_contest, "linear", side_effect=ValueError("it broke")):
            differences.append(((layer(x)[0] - ours).norm() / ours.norm()).item())
        found["log"].append(log_of(worker))
        return found | {"difference": max(differences)}

    differences = []
    with (
        with_vllms_kernels() as rows,
        patch.dict(vars(ENGINE), forced=frozenset()),
        patch.object(racing, "settle", settle),
    ):
        return serve("fp8_channel", ask)


def autotuned():
    """Not forced, beside a kernel that vLLM tunes only after the races."""
    from tuner.integrations.vllm import ENGINE

    with (
        with_vllms_kernels(channel_kernel="FlashInferFP8ScaledMMLinearKernel"),
        patch.dict(vars(ENGINE), forced=frozenset()),
    ):
        return serve("fp8_channel", log_of)


def on_block_gemm():
    """What `--tune` would tune of vLLM's Triton GEMM, and what the layers then look up."""
    from tuner.core.key import Key
    from tuner.core.target import CPU
    from tuner.integrations.engines import racing
    from tuner.integrations.vllm import ENGINE, configs, layers

    def settle(workload, stock=racing.settle):
        for _, (contest, *_) in workload.contests():
            contest.rivals_at(2).theirs()
        in_races.append(lookups.call_count)
        stock(workload)

    def sizes(keys):
        return sorted({tuple(key.bucket[field] for field in "mnk") for key in keys})

    def foretold(worker, contested):
        return sizes(layers.own_keys(layers.layers_of(worker), CPU, contested=contested))

    def ask(worker):
        found = {"kept": foretold(worker, True), "uncontested": foretold(worker, False)}
        found["lookups_in_races"] = in_races
        with patch.dict(vars(ENGINE), parts=frozenset()):
            found["configs"] = foretold(worker, False)
        calls = [call.args for call in lookups.call_args_list]
        return found | {"made": sizes(Key.of(its, its.shape(at), CPU) for its, at, _ in calls)}

    in_races = []
    with (
        with_vllms_kernels(),
        patch.dict(vars(ENGINE), forced=frozenset()),
        patch.object(racing, "settle", settle),
        patch.object(configs, "own_winner", wraps=configs.own_winner) as lookups,
    ):
        return serve("fp8_block", ask)


def preloaded():
    """Forced, on weights from vLLM's weight cache, which no kernel gets to process."""
    from vllm.model_executor.layers.quantization import fp8

    with ExitStack() as stack:
        rows = stack.enter_context(with_vllms_kernels("DeepGemmFp8BlockScaledMMKernel"))
        if has_cache := hasattr(fp8, "is_weights_pre_processed"):
            stack.enter_context(patch.object(fp8, "is_weights_pre_processed", lambda: True))
        found = serve("fp8_block", log_of)
    return found | {"shared": sorted(rows), "has_cache": has_cache}


def preloaded_experts():
    """Who serves forced experts: from disk, in the cache's client, and in its daemon."""
    from tuner.integrations.vllm import experts, selection

    def serving(automatic, load_format):
        def select(config):
            return None, experts.TritonExperts if config.moe_backend == "triton" else automatic

        config = SimpleNamespace(load_config=SimpleNamespace(load_format=load_format))
        with (
            patch("vllm.config.get_current_vllm_config_or_none", lambda: config),
            patch.object(experts, "problem", lambda *_: None),
        ):
            steered = selection._steered(select, False)
            return steered(SimpleNamespace(moe_backend="auto"))[1].__name__

    shuffling = type("Shuffling", (), {})
    found = [serving(shuffling, "auto"), serving(shuffling, "ipc_cache")]
    with patch.dict(sys.modules, {"vllm.model_executor.model_loader.weight_cache.daemon": sys}):
        return [*found, serving(shuffling, "auto"), serving(experts.TritonExperts, "auto")]


def preloaded_4_bit():
    """Why a forced 4-bit layer stays on vLLM's kernel in the cache's daemon."""
    from tuner.integrations.engines.fallback import problem_of
    from tuner.integrations.vllm import quantized

    layer = SimpleNamespace()
    with patch.dict(sys.modules, {"vllm.model_executor.model_loader.weight_cache.daemon": sys}):
        return quantized._ours("linear", layer, None, object) or problem_of(layer)


def log_of(worker):
    from tuner.integrations.vllm import layers

    return next(line for line in layers.describe(layers.layers_of(worker)) if "linear" in line)
