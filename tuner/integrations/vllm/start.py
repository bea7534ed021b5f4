"""A vLLM worker's start: the daemon keeps off the GPU, and the log says what is in place."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, partial, wraps
from typing import Any

from tuner.client import servers
from tuner.integrations.engines import lifecycle
from tuner.integrations.engines.engine import CONFIGS
from tuner.integrations.vllm import ENGINE

log = logging.getLogger("vllm.tuner")  # so that it is printed as vLLM's own lines are


def pass_on_to_ray(ray_env: Any) -> None:
    """Ray's workers inherit no environment, and vLLM copies only what it knows."""
    ray_env.DEFAULT_ENV_VAR_PREFIXES.add("TUNER_")


def watch_workers(worker_base: Any) -> None:
    """Every platform's worker is started through this one class."""
    stock = worker_base.WorkerWrapperBase.init_device

    @wraps(stock)
    def init_device(self: Any, *args: Any, **kwargs: Any) -> Any:
        lifecycle.call_or_warn(_separate_compile_cache, self.vllm_config)
        lifecycle.call_or_warn(_watch_steps, type(self.worker))
        lifecycle.hold_gpu(self.worker)
        return stock(self, *args, **kwargs)

    worker_base.WorkerWrapperBase.init_device = init_device


@cache
def _watch_steps(worker_class: type) -> None:
    """On the worker itself, since an elastic scale-up calls these past the wrapper."""
    step = lifecycle.start_step
    wrappers: dict[str, Any] = {
        "init_device": step,
        "load_model": step,
        "determine_available_memory": step,
        "initialize_from_config": step,
        "compile_or_warm_up_model": partial(step, then=_warmed_up),
        "extend_kv_cache": partial(step, then=lifecycle.release_gpu),
        "wake_up": lifecycle.holding_gpu,  # it takes back the memory that it gave up for its sleep
        "shutdown": partial(step, then=lifecycle.stopped),
    }
    for name, wrap in wrappers.items():
        if hasattr(worker_class, name):
            setattr(worker_class, name, wrap(getattr(worker_class, name)))


def _separate_compile_cache(config: Any) -> None:
    """vLLM caches torch.compile's work by its config, which so must tell whose kernels run."""
    if not (replaced := sorted(ENGINE.parts - {CONFIGS})):
        return
    if isinstance(config.additional_config, dict):
        config.additional_config["tuner"] = replaced
    else:
        os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"


def _warmed_up(worker: Any) -> None:
    config = worker.vllm_config
    # An extensible cache takes the memory that was found free only in a step after this one.
    if not getattr(config.cache_config, "enable_extensible_kv_cache", False):
        lifecycle.release_gpu(worker)
    servers.announce(str(config.model_config.served_model_name))
    if worker.rank == 0:
        for line in (*_describe_layers(worker.get_model()), *lifecycle.describe_configs()):
            log.info("tuner: %s", line)


def _describe_layers(model: Any) -> Iterator[str]:
    problems: dict[str, Counter[str | None]] = defaultdict(Counter)
    for kind, problem in filter(None, map(_classify, model.modules())):
        problems[kind][problem] += 1
    for kind, counts in sorted(problems.items()):
        if kind.removeprefix("tower ") in ENGINE.parts:
            ours = counts.pop(None, 0)
            why = "; ".join(map(str, counts))
            line = f"{kind}: {ours} layers on tuner's kernel, {counts.total()} on vLLM's"
            yield f"{line} ({why})" if why else line


def _classify(layer: Any) -> tuple[str, str | None] | None:
    """Its kind, and why it is not on tuner's kernel. Classes are known by name, not imported."""
    from tuner.integrations.engines.fallback import problem_of
    from tuner.integrations.vllm import linear, vision

    def unless_ours(implementation: Any, ours: str) -> str | None:
        if ours in _class_names(implementation):
            return problem_of(implementation)
        return f"they use {type(implementation).__name__}"

    classes = _class_names(layer)
    if classes & {"Attention", "MLAAttention"} and hasattr(layer, "impl"):
        return "attention", unless_ours(layer.impl, "TunerAttentionImpl")
    if "MMEncoderAttention" in classes:
        backend = layer.attn_backend.name
        other = None if backend == vision.BACKEND else f"they use {backend}"
        return "tower attention", other or problem_of(layer)
    if "RoutedExperts" in classes:
        kernel = getattr(layer.quant_method, "moe_kernel", None)
        experts = kernel.fused_experts if kernel else layer.quant_method
        return "moe", unless_ours(experts, "TunerExperts")
    if classes & {"LinearBase", "ParallelLMHead"}:
        return "linear", linear.problem(layer)
    return None


def _class_names(value: Any) -> set[str]:
    return {each.__name__ for each in type(value).__mro__}
