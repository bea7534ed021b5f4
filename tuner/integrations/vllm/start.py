"""A worker's start: the daemon keeps off the GPU throughout, and the log says what is in place."""

import logging
import os
import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from tuner import client
from tuner.client import reporter, servers
from tuner.client.hold import Hold
from tuner.core.errors import summary
from tuner.integrations.vllm import census, plugin

log = logging.getLogger("vllm.tuner")  # so that it is printed as vLLM's own lines are

Method = Callable[..., Any]

_HOLD = "tuner_hold"


def watch_workers(worker_base: Any) -> None:
    """Every platform's worker is started through this one class."""
    init_device = worker_base.WorkerWrapperBase.init_device

    @wraps(init_device)
    def init_device_undisturbed(self: Any, *args: Any, **kwargs: Any) -> Any:
        _quietly(_keep_compiled_graphs_apart, self.vllm_config)
        _quietly(_watch_steps, type(self.worker))
        _hold_of(self.worker).acquire()  # before vLLM first reads how much memory is free
        return init_device(self, *args, **kwargs)

    worker_base.WorkerWrapperBase.init_device = init_device_undisturbed


@cache
def _watch_steps(worker_class: type) -> None:
    """On the worker itself, since an elastic scale-up calls these past the wrapper."""
    for name, watch in _STEPS.items():
        if hasattr(worker_class, name):
            setattr(worker_class, name, watch(getattr(worker_class, name)))


def _step(then: Callable[[Any], None] | None = None) -> Callable[[Method], Method]:
    """A start that fails may leave its process alive, and must not leave the daemon waiting."""

    def watch(method: Method) -> Method:
        @wraps(method)
        def watched(worker: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                result = method(worker, *args, **kwargs)
            except BaseException:
                _release(worker)
                raise
            if then is not None:
                _quietly(then, worker)
            return result

        return watched

    return watch


def _undisturbed(method: Method) -> Method:
    @wraps(method)
    def held(worker: Any, *args: Any, **kwargs: Any) -> Any:
        _hold_of(worker).acquire()
        try:
            return method(worker, *args, **kwargs)
        finally:
            _release(worker)

    return held


def _hold_of(worker: Any) -> Hold:
    if _HOLD not in vars(worker):
        vars(worker)[_HOLD] = Hold(client.current().home)
        weakref.finalize(worker, vars(worker)[_HOLD].release)  # a start can fail between steps
    hold: Hold = vars(worker)[_HOLD]
    return hold


def _release(worker: Any) -> None:
    _hold_of(worker).release()


def _warmed_up(worker: Any) -> None:
    config = worker.vllm_config
    # An extensible cache takes the memory that was found free only in a step after this one.
    if not getattr(config.cache_config, "enable_extensible_kv_cache", False):
        _release(worker)
    servers.announce(str(config.model_config.served_model_name))
    if worker.rank == 0:
        for line in census.describe(worker.get_model(), plugin.attached()):
            log.info("tuner: %s", line)


def _stopped(worker: Any) -> None:
    _release(worker)
    reporter.flush()


_STEPS = {
    "init_device": _step(),
    "load_model": _step(),
    "determine_available_memory": _step(),
    "initialize_from_config": _step(),
    "compile_or_warm_up_model": _step(then=_warmed_up),
    "extend_kv_cache": _step(then=_release),
    "wake_up": _undisturbed,  # it takes back the memory that it gave up for its sleep
    "shutdown": _step(then=_stopped),
}


def _keep_compiled_graphs_apart(config: Any) -> None:
    """vLLM caches torch.compile's work by its config, which so must tell whose kernels run."""
    if not (replaced := sorted(plugin.attached().intersection(plugin.REPLACEMENTS))):
        return
    if isinstance(config.additional_config, dict):
        config.additional_config["tuner"] = replaced
    else:
        os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"


def _quietly(task: Callable[..., None], *arguments: Any) -> None:
    try:
        task(*arguments)
    except Exception as error:
        client.warn_once(f"{task.__name__} failed in vLLM: {summary(error)}")
