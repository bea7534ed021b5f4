"""Which Triton compiles in this process: its version, its build, and the switches that are set.

Triton is not imported, since a first lookup waits for this.
"""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

NO_TRITON = "none"

# Distributions that install the package `triton`, as a folder name spells them. Others are known
# by their RECORD, which an editable install lacks.
_DISTRIBUTIONS = ("triton", "triton_rocm", "pytorch_triton", "pytorch_triton_rocm", "amd_triton")
_VERSION = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})(?:\.([0-9]{1,9}))?(a|b|rc|\.dev)?")
_MAX_SWITCHES_TEXT = 120

# The variables that change what Triton 3.6 to 3.9 emit, by their default. TRITON_PTXAS_PATH and
# TRITON_LIBDEVICE_PATH are left out: Inductor sets them in an application, but not in its daemon.
_OFF_BY_DEFAULT = (
    "ALLOW_LHS_TMEM_LAYOUT_CONVERSION", "AMDGCN_ANALYZE_SMALL_TENSOR_RANGE",
    "AMDGCN_SCALARIZE_PACKED_FOPS", "DISABLE_LLVM_OPT", "DISABLE_MMA_V3", "DISABLE_MMA_V5",
    "DISABLE_PTXAS_OPT", "LLVM_EXTRACT_DI_LOCAL_VARIABLES", "TRITON_DEBUG",
    "TRITON_DISABLE_LINE_INFO", "TRITON_ENABLE_ASAN", "TRITON_ENABLE_EXPERIMENTAL_CONSAN",
    "TRITON_FORCE_DISABLE_FP_FUSION", "TRITON_FPSAN_HOMOMORPHIC_CASTS", "TRITON_KERNEL_OVERRIDE",
    "TRITON_SWAP_MIR_ENABLE_MISCHED",
)  # fmt: skip
_ON_BY_DEFAULT = ("AMDGCN_USE_BUFFER_ATOMICS", "AMDGCN_USE_BUFFER_OPS", "TRITON_DEFAULT_FP_FUSION")
_UNSET_BY_DEFAULT = (
    "LLVM_PASS_PLUGIN_PATH", "PTXAS_OPTIONS", "TRITON_AMD_CODEGEN_PATH",
    "TRITON_CONSAN_INIT_ALLOCATIONS", "TRITON_F32_DEFAULT", "TRITON_HIP_USE_ASYNC_COPY",
    "TRITON_HIP_USE_BLOCK_PINGPONG", "TRITON_HIP_USE_COEXEC_SCHEDULER",
    "TRITON_HIP_USE_EXPERT_SCHEDULING", "TRITON_HIP_USE_IN_THREAD_TRANSPOSE",
    "TRITON_INSTRUMENTATION_MODE", "TRITON_MOCK_PTX_VERSION", "TRITON_OVERRIDE_ARCH",
    "TRITON_PLUGIN_PATHS", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_SWAP_MIR", "USE_IR_LOC",
)  # fmt: skip
_BOOLEANS = {"true": "1", "on": "1", "yes": "1", "y": "1", "false": "0", "off": "0", "no": "0"}


@cache
def triton_build() -> str:
    """Such as `triton-3.6.0 (5f0c21aa) DISABLE_LLVM_OPT=1`, as of this process's first key."""
    package = _package_folder()
    names, files = _from_wheel(package.parent) if package else ([], [])
    if not (name := "+".join(names) or _name_from_metadata()):
        return NO_TRITON
    if package and not files:
        files = sorted(_file_stamps(package))
    return f"{name} ({_short_digest(files)}) {_switches()}".rstrip()


@lru_cache
def version_of(build: str) -> tuple[int, ...]:
    """Orders builds, oldest first. A prerelease goes before its release."""
    if not (found := _VERSION.search(build.partition(" ")[0])):
        return ()
    return int(found[1]), int(found[2]), int(found[3] or 0), not found[4]


def _package_folder() -> Path | None:
    """Of the `triton` that would be imported."""
    for folder in sys.path:
        with suppress(OSError, TypeError):  # imports skip such entries too
            if Path(folder, "triton", "__init__.py").is_file():
                return Path(folder, "triton")
    from importlib.util import find_spec  # an editable install may have an import hook

    with suppress(ImportError, OSError, ValueError):
        if (spec := find_spec("triton")) and spec.origin:
            return Path(spec.origin).parent
    return None


def _from_wheel(site: Path) -> tuple[list[str], list[bytes]]:
    """The distributions beside the package, and the lines of their RECORDs that came with a wheel.

    Bytecode, scripts, the order and the line ends depend on the installer and its prefix.
    importlib.metadata would take ten times as long as the rest of a first lookup.
    """
    names, lines = [], []
    with suppress(OSError):
        for entry in os.scandir(site):
            stem, _, suffix = entry.name.lower().rpartition(".")
            if suffix != "dist-info" or "triton" not in stem:
                continue
            record = b""
            with suppress(OSError):
                record = Path(entry, "RECORD").read_bytes()
            has_package = b"\ntriton/__init__.py," in b"\n" + record
            if has_package or stem.partition("-")[0] in _DISTRIBUTIONS:
                names.append(stem)
                lines += record.splitlines()
    files = (line for line in lines if line.startswith(b"triton/") and b".pyc," not in line)
    return sorted(names), sorted(files)


def _name_from_metadata() -> str | None:
    from importlib import metadata

    for name in _DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError, OSError, TypeError, ValueError):
            return f"{name}-{metadata.version(name)}"
    return None


def _file_stamps(package: Path) -> Iterator[bytes]:
    """For an editable install, whose code no RECORD lists. Its libraries are too large to hash."""
    for folder, subfolders, names in os.walk(package, followlinks=True):
        subfolders[:] = [name for name in subfolders if name not in ("__pycache__", "include")]
        for path in (Path(folder, name) for name in names if name.endswith((".py", ".so"))):
            with suppress(OSError):
                stat = path.stat()
                yield b"%b %d %d" % (bytes(path.relative_to(package)), stat.st_size, stat.st_mtime)


def _switches() -> str:
    changed = []
    for names, default in ((_OFF_BY_DEFAULT, "0"), (_ON_BY_DEFAULT, "1"), (_UNSET_BY_DEFAULT, "")):
        for name in names:
            value = os.environ.get(name, "").strip()
            if (value := _BOOLEANS.get(value.lower(), value)) not in ("", default):
                changed.append(f"{name}={value}")
    text = " ".join(sorted(changed))
    if len(text) <= _MAX_SWITCHES_TEXT and text.isprintable():
        return text
    # A spool file and an export take only short, printable keys.
    return f"{ascii(text)[1:_MAX_SWITCHES_TEXT]}... ({_short_digest([os.fsencode(text)])})"


def _short_digest(lines: Iterable[bytes]) -> str:
    return hashlib.blake2b(b"\n".join(lines), digest_size=4).hexdigest()


def own_cache() -> Path:
    """The Triton cache that this environment names."""
    home = os.environ.get("TRITON_HOME") or "~"
    cache = os.environ.get("TRITON_CACHE_DIR") or f"{home}/.triton/cache"
    return Path(os.path.abspath(os.path.expanduser(cache)))  # noqa: PTH100, PTH111
