"""A worker's start: the daemon keeps off the GPU throughout, and the log says what is in place."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

from tuner import client
from tuner.client import later, servers
from tuner.client.hold import Hold
from tuner.core.errors import summary
from tuner.integrations.vllm import census, plugin

log = logging.getLogger("vllm.tuner")  # so that it is printed as vLLM's own lines are


def watch_workers(worker_base: Any) -> None:
    """Every platform's workers are driven through this one class."""
    wrapper, hold = worker_base.WorkerWrapperBase, Hold(client.current().home)
    init_device = wrapper.init_device

    @wraps(init_device)
    def init_device_undisturbed(self: Any, *args: Any, **kwargs: Any) -> Any:
        _quietly(_keep_compiled_graphs_apart, self.vllm_config)
        hold.acquire()  # before vLLM first reads how much memory is free
        return init_device(self, *args, **kwargs)

    def compile_or_warm_up_model(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self.worker.compile_or_warm_up_model(*args, **kwargs)
        finally:
            hold.release()
        _quietly(_tell, self)
        return result

    shutdown = wrapper.shutdown

    @wraps(shutdown)
    def shutdown_and_release(self: Any, *args: Any, **kwargs: Any) -> Any:
        hold.release()  # a start that failed may leave its process alive
        _quietly(later.flush)
        return shutdown(self, *args, **kwargs)

    wrapper.init_device, wrapper.shutdown = init_device_undisturbed, shutdown_and_release
    wrapper.compile_or_warm_up_model = compile_or_warm_up_model


def _keep_compiled_graphs_apart(config: Any) -> None:
    """vLLM caches torch.compile's work by its config, which so must tell whose kernels run."""
    replaced = sorted(plugin.attached().intersection(plugin.REPLACEMENTS))
    if replaced:
        config.additional_config["tuner"] = replaced


def _tell(wrapper: Any) -> None:
    servers.announce(str(wrapper.vllm_config.model_config.served_model_name))
    if wrapper.worker.rank == 0:
        for line in census.describe(wrapper.worker.get_model(), plugin.attached()):
            log.info("tuner: %s", line)


def _quietly(task: Callable[..., None], *arguments: Any) -> None:
    try:
        task(*arguments)
    except Exception as error:
        client.warn_once(f"{task.__name__} failed in vLLM: {summary(error)}")
