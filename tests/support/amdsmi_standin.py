"""A stand-in libamd_smi.so under the real `amdsmi` package, of any version from 6.2.

The library answers each call with the bytes of a file. The package's own ctypes structures pack
those files, so the layouts are right for whichever version is in use.
"""

import ctypes
import importlib.util
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

VARIABLE = "TUNER_TEST_AMDSMI"
UNKNOWN_32, UNKNOWN_64 = 2**32 - 1, 2**64 - 1

_SOURCE = r"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 2 };

static int answer(const char *topic, intptr_t handle, void *out) {
    char path[4096];
    snprintf(path, sizeof path, "%s/answers/%s.%ld", getenv("ROCM_PATH"), topic, (long)handle);
    FILE *file = fopen(path, "rb");
    if (!file) return NOT_SUPPORTED;
    for (int byte, at = 0; (byte = fgetc(file)) != EOF; at++) ((char *)out)[at] = byte;
    fclose(file);
    return SUCCESS;
}

int amdsmi_init(uint64_t flags) {
    char fault = 0;
    answer("fault", 0, &fault);
    printf("chatter with no newline");
    fflush(stdout);
    if (fault == 'c') abort();
    if (fault == 'h') pause();
    return fault == 'r' ? NOT_SUPPORTED : SUCCESS;
}

int amdsmi_get_socket_handles(uint32_t *count, intptr_t *handles) {
    answer("count", 0, count);
    for (uint32_t at = 0; handles && at < *count; at++) handles[at] = at + 1;
    return SUCCESS;
}

int amdsmi_get_processor_handles(intptr_t socket, uint32_t *count, intptr_t *handles) {
    *count = 1;
    if (handles) handles[0] = socket;
    return SUCCESS;
}

#define SERVE(topic) \
    int amdsmi_get_gpu_##topic(intptr_t handle, void *out) { return answer(#topic, handle, out); }
SERVE(asic_info) SERVE(device_bdf) SERVE(kfd_info) SERVE(enumeration_info)
"""


@dataclass(frozen=True)
class Gpu:
    """None stands for what the library cannot tell."""

    arch: str | None
    units: int | None
    name: str = ""
    bus: int = 3
    hip_id: int | None = None
    node: int | None = None
    partition: int = 0


def packages():
    """The folders that hold an `amdsmi`. The variable may name several, as PATH does."""
    folders = os.environ.get(VARIABLE, "")
    return [Path(folder).absolute() for folder in folders.split(os.pathsep) if folder]


class StandIn:
    """Use with `package` on the Python path and `rocm` as ROCM_PATH."""

    def __init__(self, package, rocm):
        self.package, self.rocm = package, rocm
        (metadata,) = package.glob("amdsmi-*.dist-info")
        self.version = tuple(map(int, re.findall(r"\d+", metadata.name)[:2]))
        path = package / "amdsmi/amdsmi_wrapper.py"
        spec = importlib.util.spec_from_file_location("amdsmi_wrapper", path)
        self._wrapper = importlib.util.module_from_spec(spec)
        with mock.patch("ctypes.CDLL"):
            spec.loader.exec_module(self._wrapper)
        self._symbols = set(re.findall(r"_libraries\['libamd_smi.so'\]\.(\w+)", path.read_text()))
        (rocm / "answers").mkdir(parents=True)
        (rocm / "lib").mkdir()

    def compile(self, without=()):
        """Leaving a symbol out makes it the library of another ROCm release."""
        served = {f"amdsmi_get_gpu_{topic}" for topic in re.findall(r"SERVE\((\w+)\)", _SOURCE)}
        rest = self._symbols - served - set(re.findall(r"amdsmi_\w+", _SOURCE)) - set(without)
        source = _SOURCE + "".join(f"int {name}() {{ return NOT_SUPPORTED; }}\n" for name in rest)
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", self.rocm / "lib/libamd_smi.so"]
        subprocess.run(command, input=source, text=True, check=True)
        return self

    def show(self, gpus, fault=""):
        """`gpus` are in amdsmi's order. `fault` is "crash", "hang" or "refuse"."""
        for old in (self.rocm / "answers").iterdir():
            old.unlink()
        self._answer("fault", 0, fault[:1].encode())
        self._answer("count", 0, ctypes.c_uint32(len(gpus)))
        for handle, gpu in enumerate(gpus, 1):
            self._answer("device_bdf", handle, ctypes.c_uint64(gpu.bus << 8))
            self._pack(
                "asic_info",
                handle,
                market_name=gpu.name.encode(),
                num_of_compute_units=gpu.units or UNKNOWN_32,
                target_graphics_version=self._graphics_version(gpu.arch),
            )
            if gpu.node is not None:
                self._pack("kfd_info", handle, node_id=gpu.node, current_partition_id=gpu.partition)
            if gpu.hip_id is not None:
                self._pack("enumeration_info", handle, hip_id=gpu.hip_id)

    def _graphics_version(self, arch):
        if arch is None:
            return UNKNOWN_64
        if self.version == (6, 3):
            return int(f"{arch[3:-1]}{int(arch[-1], 16)}")
        return int(arch[3:], 16)

    def _pack(self, topic, handle, **fields):
        if structure := getattr(self._wrapper, f"amdsmi_{topic}_t", None):
            self._answer(topic, handle, structure(**fields))

    def _answer(self, topic, handle, content):
        (self.rocm / "answers" / f"{topic}.{handle}").write_bytes(bytes(content))
