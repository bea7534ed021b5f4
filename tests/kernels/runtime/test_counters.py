"""Counters can be had for as long as an application can launch."""

import pytest

LATE = """
import atexit, contextlib, ctypes, threading, torch

torch.cuda.current_stream = torch.cuda.set_device = lambda device: None
torch.cuda.stream = contextlib.nullcontext

def take():
    from tuner.kernels.runtime import counters

    counters.is_capturing = lambda: False
    held = counters.Counters(torch.device("cpu"))
    print(ctypes.string_at(held.take(4, 0)[0], 16) == bytes(16))

atexit.register(take)
threading.Thread(target=lambda: (threading.main_thread().join(), take())).start()
"""


@pytest.mark.slow
def test_after_the_main_thread_has_returned_and_at_exit(site):
    done = site.python(LATE)
    assert done.stdout.split() == ["True", "True"], done.stderr
