"""What tuner does between the steps of a worker's start, so that no request waits for it."""

import weakref
from typing import Any

import torch

from tuner.core.target import CPU
from tuner.integrations.engines import lifecycle, preparation
from tuner.integrations.engines.incumbent import describe_verdicts
from tuner.integrations.engines.workload import Workload
from tuner.integrations.vllm import ENGINE, layers
from tuner.kernels.runtime import binaries, binding
from tuner.kernels.runtime.tensors import target_of


class WarmUp:
    """Its methods are called in this order. The first two may be called again."""

    def __init__(self, worker: Any, log: preparation.Log) -> None:
        self._reference, self._log = weakref.ref(worker), log  # the worker holds this object
        self._target = target_of(worker.device)
        self._compilation = preparation.Compilation(worker.device, log)
        self._is_tuned = self._is_compiling = False
        self._stand_ins: binding.StandIns | None = None
        binaries.keep_in(ENGINE.triton_cache)
        binding.set_stand_ins(None)  # those of an earlier engine in this process

    @property
    def _worker(self) -> Any:
        return self._reference()

    def tune(self) -> None:
        """While the cache's memory is still free."""
        if self._is_tuned or not ENGINE.tuning_seconds:
            return
        self._is_tuned = True
        worker, config = self._worker, self._worker.vllm_config
        workload = Workload(layers.served(layers.layers_of(worker)), self._target)
        sizes = workload.sizes(config.compilation_config.cudagraph_capture_sizes or ())
        parallel = config.parallel_config
        ranks = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
        if self._target != CPU:
            torch.cuda.empty_cache()
        lifecycle.release_gpu(worker)
        preparation.tune(
            workload.keys(), sizes, worker.device, ENGINE.tuning_seconds, ranks, self._log
        )

    def start_compiling(self) -> None:
        """Before vLLM measures the free memory. The compilers run beside torch.compile."""
        if self._is_compiling:
            return
        self._is_compiling = True
        if self._is_tuned:
            lifecycle.hold_gpu(self._worker)  # which waits until no timing worker is left
            preparation.pin_new_winners()
        if self._target != CPU:
            served = layers.served(layers.layers_of(self._worker))
            known = [each for each in served if each.served.knows_strides]
            self._compilation.start(Workload(known, self._target))

    def load_binaries(self) -> None:
        """Once the cache exists and each layer has run, and before graphs are captured."""
        lifecycle.call_or_warn(_warm_slot_mapping, self._worker.model_runner)
        if self._target != CPU and (served := layers.served(layers.layers_of(self._worker))):
            self._stand_ins = self._compilation.finish(Workload(served, self._target))

    def ready(self) -> list[str]:
        """From here on no config is waited for. Returns who serves what, and why."""
        binding.set_stand_ins(self._stand_ins)
        return [*layers.describe(layers.layers_of(self._worker)), *describe_verdicts()]


@torch.inference_mode()
def _warm_slot_mapping(runner: Any) -> None:
    """The older model runner leaves this Triton kernel out of its dummy steps."""
    if table := getattr(getattr(runner, "input_batch", None), "block_table", None):
        no_tokens = torch.zeros(2, dtype=torch.int32, device=runner.device)
        table.compute_slot_mapping(1, no_tokens, no_tokens[:1].long())
