"""Puts the emulator under Triton's own HIP driver and launchers, with CPU tensors as its memory.

A fault comes back as on a card: the launch raises Triton's RuntimeError, with the fault's text.
"""

import ctypes
import hashlib
import os
import subprocess
import traceback
import weakref
from collections import Counter
from pathlib import Path

import torch
import triton
from triton.backends.amd import driver as amd

from support.amdgcn.decode import decode
from support.amdgcn.execute import Dispatch, Program
from support.amdgcn.faults import Fault
from support.amdgcn.memory import Allocation

_LAUNCH_FAILURE = 719
_POINTERS = ctypes.POINTER(ctypes.c_void_p)
_Load = ctypes.CFUNCTYPE(ctypes.c_int, _POINTERS, ctypes.c_void_p)
_Launch = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, _POINTERS
)


class _Standin(ctypes.Structure):
    _fields_ = (
        ("arch", ctypes.c_char * 32),
        ("wave_size", ctypes.c_int),
        ("compute_units", ctypes.c_int),
        ("lds_bytes", ctypes.c_int),
        ("error", ctypes.c_char * 1024),
        ("load", _Load),
        ("launch", _Launch),
    )


def build_library():
    """In Triton's cache, since its path is compiled into the launchers that are cached there."""
    source = Path(__file__).with_suffix(".c")
    digest = hashlib.sha256(source.read_bytes() + triton.__version__.encode()).hexdigest()[:16]
    library = Path(triton.knobs.cache.dir, f"hip-standin-{digest}", "libamdhip64.so")
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        built, headers = library.with_name(str(os.getpid())), Path(amd.__file__).parent / "include"
        subprocess.run(["cc", "-shared", "-fPIC", "-I", headers, source, "-o", built], check=True)
        built.replace(library)
    return library


class Runtime:
    """A process has one. Triton must not be interpreting."""

    def __init__(self, target):
        self.target = target
        self.seed = None  # of the order of waves and workgroups: see `Program.run`
        self.stream = 1  # a new one after each failure, which may have left its counters set
        self.executed = Counter()  # instructions by name, over all waves
        self.launched = []  # the decoded kernels
        self._programs, self._files = [], {}
        self._storages = _track_storages()

        os.environ["TRITON_LIBHIP_PATH"] = library = str(build_library())
        self._standin = standin = _Standin.in_dll(ctypes.CDLL(library), "standin")
        standin.arch, standin.compute_units = target.arch.encode(), target.units
        standin.wave_size, standin.lds_bytes = target.chip.wave, target.chip.shared_bytes
        standin.load = _Load(self._reporting(self._load))
        standin.launch = _Launch(self._reporting(self._launch))
        triton.knobs.runtime.kernel_load_start_hook.add(self._note_files)
        # After a failed launch Triton would call it, and turn the error into a SystemError.
        triton.knobs.runtime.launch_exit_hook = None
        driver = amd.HIPDriver()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device=None: self.stream
        triton.runtime.driver.set_active(driver)

    def _reporting(self, function):
        """An exception cannot pass through C."""

        def call(*arguments):
            try:
                function(*arguments)
            except BaseException as error:
                if not isinstance(error, Fault):
                    traceback.print_exc()
                self._standin.error = f"{type(error).__name__}: {error}".encode()[:900]
                self.stream += 1
                return _LAUNCH_FAILURE
            return 0

        return call

    def _note_files(self, module, function, name, files, key):
        self._files = {Path(path).suffix: Path(path) for path in files.values()}

    def _load(self, module, image):
        """What runs is the text from which Triton assembled `image`."""
        binary = self._files[".hsaco"].read_bytes()
        if ctypes.string_at(image, len(binary)) != binary:
            raise Fault("the image is not the binary that Triton is loading")
        kernel = decode(self._files[".amdgcn"].read_text())
        if kernel.arch != self.target.arch:
            raise Fault(f"a binary for {kernel.arch} cannot run on {self.target.arch}")
        self._programs.append(Program(kernel))
        module[0] = len(self._programs)

    def _launch(self, function, sizes, stream, pointers):
        program, (*grid, threads, lds_bytes) = self._programs[function - 1], sizes[:5]
        if stream != self.stream:
            raise Fault(f"the launch is on stream {stream}, and the current one is {self.stream}")
        explicit = [each for each in program.kernel.arguments if not each.kind.startswith("hidden")]
        arguments = [ctypes.string_at(pointers[i], each.size) for i, each in enumerate(explicit)]
        addresses = {
            index: int.from_bytes(arguments[index], "little")
            for index, each in enumerate(explicit)
            if each.kind == "global_buffer"
        }
        dispatch = Dispatch(tuple(grid), threads, lds_bytes, arguments, self._reachable(addresses))
        self.launched.append(program.kernel)
        self.executed += program.run(dispatch, self.seed)

    def _reachable(self, addresses):
        """The live storages that the arguments point into. A kernel may touch nothing else."""
        allocations = []
        for storage in list(self._storages.values()):
            start, size = storage.data_ptr(), storage.nbytes()
            if inside := [i for i, address in addresses.items() if start <= address < start + size]:
                allocations.append(Allocation.at(f"argument {inside[0]}", start, size))
        return allocations


def _track_storages():
    """Every address that reaches a launch was read by `data_ptr`, so that notes the storages."""
    storages, data_ptr = weakref.WeakValueDictionary(), torch.Tensor.data_ptr

    def noting_data_ptr(tensor):
        storage = tensor.untyped_storage()
        storages[storage.data_ptr(), storage.nbytes()] = storage
        return data_ptr(tensor)

    torch.Tensor.data_ptr = noting_data_ptr
    return storages
