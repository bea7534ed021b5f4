"""A process in which Triton compiles for emulated cards. The tests' own process interprets."""

import faulthandler
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tuner import Target

# The compute units of MI210, MI300X, MI355X, RX 7900 XTX, Radeon 8060S and RX 9070 XT.
CHIPS = {"gfx90a": 104, "gfx942": 304, "gfx950": 256, "gfx1100": 96, "gfx1151": 40, "gfx1201": 64}
EMULATED_UNITS = 8  # few, so that small shapes take the paths of large ones

_runtime = None  # in the child


class CardProcess:
    """`triton_folder` holds a Triton to use in place of the installed one.

    Each change of chip starts a new process. Triton 3.6 keeps the fp8 conversions of the first
    chip that it compiles one for, and gives them to every other.
    """

    def __init__(self, triton_folder=None):
        self._triton_folder, self._pool, self._arch = triton_folder, None, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def call(self, arch, function, *arguments, seed=None):
        """`function(runtime, *arguments)` on that chip. `seed` orders waves and workgroups."""
        if arch != self._arch:
            self._stop()
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["torch"])
            self._pool = ProcessPoolExecutor(1, context, _start, (arch, self._triton_folder))
            self._arch = arch
        try:
            return self._pool.submit(_call, seed, function, arguments).result()
        except BrokenProcessPool:  # LLVM aborts on some errors
            self._stop()
            raise

    def _stop(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = self._arch = None


def _start(arch, triton_folder):
    global _runtime
    os.environ.update(TRITON_INTERPRET="0", TUNER_MODE="off")
    faulthandler.enable()
    if triton_folder:
        sys.path.insert(0, triton_folder)
    from support.amdgcn import card
    from tuner.kernels.runtime import options

    if arch in options._UNITS_PER_XCD:  # 8 XCDs of one unit, since their count is in the binaries
        options._UNITS_PER_XCD[arch] += (1,)
    _runtime = card.install(Target(arch, EMULATED_UNITS))


def _call(seed, function, arguments):
    _runtime.seed = seed
    _runtime.executed.clear()
    _runtime.launched.clear()
    return function(_runtime, *arguments)
