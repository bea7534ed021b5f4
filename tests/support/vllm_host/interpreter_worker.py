import gc

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager

from tuner.client.hold import is_held
from tuner.core.home import Home

torch.accelerator.max_memory_allocated = lambda *_: 0
torch.accelerator.empty_host_cache = lambda: None
torch.cuda.get_device_capability = lambda *_: (9, 0)
torch.cuda.memory.get_allocator_backend = lambda: "none"
unquantized._get_priority_backends = lambda _: [unquantized.UnquantizedMoeBackend.TRITON]

# vLLM collects garbage many times in each start, which is a third of a tiny model's whole run
# unless the modules stay frozen.
gc.freeze()
gc.unfreeze = lambda: None


class InterpreterWorker(CPUWorker):
    def init_device(self):
        super().init_device()
        init_workspace_manager(self.device)
        get_tp_group().device = self.device  # where the loader of int4 experts puts them

    def wake_up(self):
        return is_held(Home.from_environment())
