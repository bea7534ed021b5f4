"""What is installed, found out without importing it."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from tuner.core.target import Vendor
from tuner.devices import files


def torch_vendor() -> Vendor:
    """Whose GPUs the installed torch was built for; "cpu" also if there is no torch."""
    folder = package_folder("torch")
    version = files.text(folder / "version.py") if folder else ""
    if re.search(r"""^hip\b[^=\n]*=\s*['"]""", version, re.MULTILINE):
        return "amd"
    return "nvidia" if re.search(r"""^cuda\b[^=\n]*=\s*['"]""", version, re.MULTILINE) else "cpu"


def has_amdsmi() -> bool:
    return bool(rocm_amdsmi_folder() or package_folder("amdsmi"))


def rocm_amdsmi_folder() -> Path | None:
    """Where ROCm keeps the Python package that it ships but does not install."""
    rocm = os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm"
    folder = Path(rocm, "share/amd_smi")
    return folder if "__init__.py" in files.names(folder / "amdsmi") else None


def package_folder(name: str) -> Path | None:
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent if spec and spec.origin else None
