"""An unseen shape runs at once, is tuned in the background, and gets faster in a live process."""

import os
import subprocess
import sys
import tempfile
import time

import torch

import tuner
from tuner.core.fields import shape_text
from tuner.devices import blind_environment

ON_GPU = torch.cuda.is_available()
SHAPE = {"m": 16, "n": 1792, "k": 5120} if ON_GPU else {"m": 16, "n": 320, "k": 448}


def command(*words: str) -> None:
    print(f"\n$ tuner {' '.join(words)}", flush=True)
    subprocess.run([sys.executable, "-m", "tuner", *words], check=True)


def measure(heading: str) -> float:
    from tuner import kernels
    from tuner.worker.measure import timer_for

    torch.manual_seed(0)
    x, *weights = (
        torch.randn(rows, SHAPE["k"], device="cuda" if ON_GPU else "cpu").bfloat16()
        for rows in [SHAPE["m"], *[SHAPE["n"]] * (16 if ON_GPU else 1)]  # more than L2 holds
    )
    expected = x.float() @ weights[0].float().T
    error = (kernels.linear(x, weights[0]) - expected).norm() / expected.norm()
    time_us = timer_for(lambda w: kernels.linear(x, w), weights, x.device.type).microseconds(0.3)
    config, source = tuner.lookup("linear", **SHAPE, dtype="bf16")
    print(f"\n{heading}: {time_us:,.1f} us, relative error {error:.4f}")
    print(f"  {source} config: {shape_text(config)}", flush=True)
    return time_us


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="tuner-demo-") as home:
        for name in ("TUNER_MODE", "TUNER_DATABASE_URL", "TUNER_SNAPSHOT"):
            os.environ.pop(name, None)
        os.environ.update(TUNER_HOME=home, TRITON_INTERPRET="0" if ON_GPU else "1")
        if not ON_GPU:  # the machine may have a GPU that this torch cannot use
            os.environ.update(blind_environment())
        command("daemon", "start")
        try:
            before = measure(f"kernels.linear on {shape_text(SHAPE)}, never seen before")
            command("daemon", "status")
            command("wait", "--timeout", "600")
            command("show", "linear", *shape_text(SHAPE).split(), "dtype=bf16")
            time.sleep(1)  # a running process looks for new winners a few times a second
            after = measure("The same call, in the same process")
            print(f"\n{before / after:.2f} times as fast, with no restart.")
        finally:
            command("daemon", "stop")


if __name__ == "__main__":
    main()
