"""A vLLM worker's start: tuning, compiling, keeping the daemon off the GPU, and the log.

The engine calls each step on all ranks and waits for them, so the end of a step is a barrier.
"""

import logging
import math
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any

from tuner.client import servers
from tuner.integrations.engines import lifecycle
from tuner.integrations.vllm import ENGINE
from tuner.integrations.vllm.compile_cache import separate_compile_cache

if TYPE_CHECKING:
    from tuner.integrations.vllm.warm_up import WarmUp

log = logging.getLogger("vllm.tuner")  # so that it is printed as vLLM's own lines are

_WARM_UP = "tuner_warm_up"


def pass_on_to_ray(ray_env: Any) -> None:
    """Ray's workers inherit no environment, and vLLM copies only what it knows."""
    ray_env.DEFAULT_ENV_VAR_PREFIXES.add("TUNER_")


def wait_for_tuning(core_client: Any) -> None:
    """A front end gives up on an engine that takes too long to start."""
    core_client.VLLM_ENGINE_READY_TIMEOUT_S += math.ceil(ENGINE.tuning_seconds)


def watch_workers(worker_base: Any) -> None:
    """Every platform's worker is started through this one class."""
    stock = worker_base.WorkerWrapperBase.init_device

    @wraps(stock)
    def init_device(self: Any, *args: Any, **kwargs: Any) -> Any:
        lifecycle.call_or_warn(separate_compile_cache, self.vllm_config)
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
        # By this step, which was renamed, the model and its page size are final.
        "get_kv_cache_spec": partial(step, first=_tune),
        "get_kv_cache_layer_configs": partial(step, first=_tune),
        "determine_available_memory": partial(step, first=_start_compiling),
        "initialize_from_config": partial(step, first=_start_compiling),  # a model without a cache
        "compile_or_warm_up_model": partial(step, first=_load_binaries, then=_warmed_up),
        "extend_kv_cache": partial(step, then=lifecycle.release_gpu),
        "wake_up": lifecycle.holding_gpu,  # it takes back the memory that it gave up for its sleep
        "shutdown": partial(step, then=lifecycle.stopped),
    }
    for name, wrap in wrappers.items():
        if hasattr(worker_class, name):
            setattr(worker_class, name, wrap(getattr(worker_class, name)))


def _warm_up_of(worker: Any) -> "WarmUp":
    from tuner.integrations.vllm.warm_up import WarmUp

    if _WARM_UP not in vars(worker):
        vars(worker)[_WARM_UP] = WarmUp(worker, partial(_log, worker.rank))
    warm_up: WarmUp = vars(worker)[_WARM_UP]
    return warm_up


def _tune(worker: Any) -> None:
    _warm_up_of(worker).tune()


def _start_compiling(worker: Any) -> None:
    _warm_up_of(worker).start_compiling()


def _load_binaries(worker: Any) -> None:
    _warm_up_of(worker).load_binaries()


def _warmed_up(worker: Any) -> None:
    config = worker.vllm_config
    # An extensible cache takes the memory that was found free only in a step after this one.
    if not getattr(config.cache_config, "enable_extensible_kv_cache", False):
        lifecycle.release_gpu(worker)
    verdicts = _warm_up_of(worker).ready()
    servers.announce(str(config.model_config.served_model_name), verdicts)
    for line in (*verdicts, *lifecycle.describe_configs()):
        _log(worker.rank, line)


def _log(rank: int, line: str) -> None:
    log.log(logging.DEBUG if rank else logging.INFO, "tuner: %s", line)
