"""Makes tuner take CPU tensors for those of an emulated card.

Call `install` before any kernel is imported. From there on the path is a real card's: Binding,
DirectLauncher, and Triton's HIP launcher.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from support.amdgcn.hip import Runtime
from tuner.compat import torch as compat
from tuner.devices import torch_probe
from tuner.kernels.runtime import tensors
from tuner.worker import harness, measure

_INSTRUCTION_SECONDS = 1e-4  # so long that one call fills a round of timing


def install(target):
    runtime = Runtime(target)
    torch.set_num_threads(1)
    tensors.target_of = lambda device: target
    compat.current_device = lambda: None  # the index of torch's CPU device
    compat.current_stream = lambda device: runtime.stream
    compat.is_capturing = lambda: False
    # The counters are zeroed on the current stream.
    torch.cuda.current_stream = torch.cuda.set_device = lambda device=None: None
    torch.cuda.stream = nullcontext
    return runtime


def install_in_timing_worker(target):
    """Its tensors stay on the CPU, and its clock counts emulated instructions."""
    runtime = install(target)
    torch.cuda.is_available = lambda: True
    torch.cuda.set_per_process_memory_fraction = lambda fraction: None
    torch.cuda.memory_reserved = lambda: 0
    torch_probe.target_of = lambda index: target
    measure.perf_counter = lambda: runtime.executed.total() * _INSTRUCTION_SECONDS
    measure.ContentionProbe = lambda: SimpleNamespace(is_contended=lambda: False)
    measure.check_device = lambda device: None  # a fault of the emulator is not sticky
    on_device = harness.Harness
    harness.Harness = lambda tunable, shape, _, **how: on_device(tunable, shape, "cpu", **how)
