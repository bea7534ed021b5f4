"""Sets up .venv for `make demo` and `make test`.

A torch that the calling Python has is used where it lies, with its Triton. Neither is ever
replaced: a ROCm build would not survive that.
"""

import os
import site
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON = ROOT / ".venv" / "bin" / "python"
TORCH, TRITON = "torch==2.13.0", "triton==3.6.0"


def ask(code: str) -> str:
    return subprocess.check_output([PYTHON, "-c", code], text=True).strip()


def has(module: str) -> bool:
    return ask(f"import importlib.util as u; print(bool(u.find_spec({module!r})))") == "True"


def install(*arguments: str) -> None:
    print("installing", *arguments, flush=True)
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, *arguments], check=True, cwd=ROOT)


def site_packages() -> Path:
    return Path(ask("import sysconfig; print(sysconfig.get_path('purelib'))"))


def collect_rarely() -> None:
    """The tests start thousands of processes. With torch or vLLM, each spends a third of its time
    collecting garbage, among its imports and as it exits."""
    line = "import atexit, gc; gc.set_threshold(50_000); atexit.register(gc.freeze)\n"
    (site_packages() / "collect-rarely.pth").write_text(line)


def borrow_packages() -> None:
    """A venv does not see the packages of the venv that made it, unless it is told to."""
    folders = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
    own = site_packages()
    lines = (f"import site; site.addsitedir({f!r})\n" for f in folders if Path(f) != own)
    if Path(sys.prefix) != ROOT / ".venv":
        (own / "borrowed-torch.pth").write_text("".join(lines))


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("tuner needs Python 3.11 or later: make PYTHON=python3.12 ...")
    import tomllib

    if not os.access(PYTHON, os.X_OK):
        venv.create(ROOT / ".venv", with_pip=True, symlinks=True)
    collect_rarely()
    if not has("torch") and find_spec("torch"):
        borrow_packages()
    if not has("torch"):
        install(TORCH)
    if not has("triton"):
        install(TRITON)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["dev"]]
    install(*(name for name in wanted if not name.startswith("torch")))
    install("--no-deps", "--editable", ".")


if __name__ == "__main__":
    main()
