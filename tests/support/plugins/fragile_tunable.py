"""Two Triton configs whose compiles can meet a fault, and a slower library that needs no compiler.

The fault is the word in the file that FAULT_FILE names. With `run:` before it, it strikes in the
timing worker instead; with `only:`, just for step 1.
"""

import errno
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

from steady_clock import charge

from tuner import Config, Cost, Size, Space, Tunable
from tuner.core.tunable import Binary

LIBRARY = Config(backend="blas")
SPILLING = 300  # the n at which step 1 spills
UNFORESEEN = 301  # the n at which `likely_calls` raises
NO_DEFAULT = 305  # the n at which `default` raises
UNPARSED, NO_BUCKET, LOST_FIELD = 306, 307, 308  # the n at which a shape cannot be read
_unseen = {302, 303, 304}  # the last n of these waits for a binary in `triton`, beside FAULT_FILE


def _provoke(fault):
    if fault == "memory":
        bytearray(2**60)
    elif fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "assembler_killed":
        subprocess.run(["sh", "-c", "kill -9 $$"], check=True)
    elif fault == "starved":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "slow":
        time.sleep(3600)
    elif fault == "no_cc":
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
    elif fault == "cache_gone":
        shutil.rmtree(cache := Path(os.environ["TRITON_CACHE_DIR"]))
        cache.touch()
        raise RuntimeError("the assembler failed, and does not say why")
    elif fault == "unfit":
        raise RuntimeError("static assertion failed")
    elif fault == "wrapped":
        raise RuntimeError("at 12:4") from OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    elif fault:
        raise OSError(code := getattr(errno, fault), os.strerror(code))


def _meet_fault(config, stage):
    path = Path(os.environ["FAULT_FILE"])
    *where, fault = path.read_text().split(":") if path.exists() else [""]
    here = stage in where or (stage == "compile" and "run" not in where)
    if here and config != LIBRARY and ("only" not in where or config["step"] == 1):
        _provoke(fault)


class Fragile(Tunable):
    name = "fragile"
    fields = (Size("n"),)

    def complete(self, shape):
        if shape["n"] == UNPARSED:
            raise LookupError("no such shape")
        if shape["n"] == LOST_FIELD:
            del shape["n"]

    def bucket(self, shape):
        if shape["n"] == NO_BUCKET:
            raise LookupError("no bucket")
        return super().bucket(shape)

    def default(self, shape, target):
        if shape["n"] == NO_DEFAULT:
            raise LookupError("no default")
        return Config(step=0)

    def space(self, shape, target):
        return Space({"step": (0, 1)}, starts=[LIBRARY, Config(step=1)])

    def cost(self, shape):
        return Cost(1, 1)

    def compile(self, shape, config, target, call):
        _meet_fault(config, "compile")
        (Path(os.environ["TRITON_CACHE_DIR"]) / f"step-{config['step']}").mkdir(exist_ok=True)
        return [Binary("step", 0, False, 300 * config["step"] * (shape["n"] == SPILLING))]

    def likely_calls(self, shape, target):
        if shape["n"] == UNFORESEEN:
            raise LookupError("no forecast")
        return ()

    def inputs(self, shape, device):
        import torch

        _unseen.discard(shape["n"])
        while not (_unseen or any(Path(os.environ["FAULT_FILE"]).with_name("triton").iterdir())):
            time.sleep(0.02)
        return torch.randn(shape["n"], device=device)

    def reference(self, inputs):
        return 2 * inputs

    def run(self, inputs, config):
        _meet_fault(config, "run")
        charge(0.05 if config == LIBRARY else 0)
        return inputs + inputs


FRAGILE = Fragile()
