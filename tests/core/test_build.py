"""Triton's build, as a key names it."""

import os
import sys
from itertools import pairwise

import pytest

from tuner.core import build
from tuner.core.key import Key
from tuner.core.miss import Miss

WHEEL = ["triton/__init__.py,sha256=a,1", "triton/_C/libtriton.so,sha256=b,2"]
triton_build = build.triton_build.__wrapped__


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a Triton first on the path, and returns its build."""
    for name in (*build._OFF_BY_DEFAULT, *build._ON_BY_DEFAULT, *build._UNSET_BY_DEFAULT):
        monkeypatch.delenv(name, raising=False)

    def install(folder, record, newline="\n", code="", distribution="triton"):
        info = f"{distribution}-3.6.0.dist-info"
        for name in ("triton", info):
            (tmp_path / folder / name).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "triton/__init__.py").write_text(code)
        os.utime(tmp_path / folder / "triton/__init__.py", (1, 1))
        (tmp_path / folder / info / "RECORD").write_text(newline.join(record))
        monkeypatch.setattr(sys, "path", [str(tmp_path / folder), *sys.path])
        return triton_build()

    return install


def test_one_wheel_is_one_build_whatever_installed_it(install):
    of_pip = [
        "../../../bin/proton,sha256=c,232",
        "triton-3.6.0.dist-info/INSTALLER,sha256=d,4",
        "triton/__pycache__/__init__.cpython-311.pyc,,",
        *reversed(WHEEL),
    ]
    assert install("pip", of_pip, "\r\n") == install("uv", WHEEL)
    assert triton_build().startswith("triton-3.6.0 (")
    assert install("uv", WHEEL) != install("fork", [WHEEL[0], WHEEL[1].replace("=b", "=c")])


@pytest.mark.parametrize(
    ("distribution", "record"),
    [("amd_triton", WHEEL), ("amd_triton", ["__editable__.pth,,"]), ("rocm_triton_nightly", WHEEL)],
)
def test_the_distribution_that_installs_the_package_names_the_build(install, distribution, record):
    install("site", ["triton_kernels/__init__.py,sha256=a,1"], distribution="triton_kernels")
    assert install("site", record, distribution=distribution).startswith(f"{distribution}-3.6.0 (")


def test_an_editable_install_follows_its_files(install):
    record = ["__editable__.triton-3.6.0.pth,sha256=a,1"]
    assert install("src", record) == install("src", record) != install("src", record, code="x = 1")


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("DISABLE_LLVM_OPT", "True", " DISABLE_LLVM_OPT=1"),
        ("DISABLE_LLVM_OPT", "0", ""),
        ("AMDGCN_USE_BUFFER_OPS", "0", " AMDGCN_USE_BUFFER_OPS=0"),
        ("AMDGCN_USE_BUFFER_OPS", "1", ""),
        ("TRITON_HIP_USE_ASYNC_COPY", "0", " TRITON_HIP_USE_ASYNC_COPY=0"),
        ("PTXAS_OPTIONS", "-O1", " PTXAS_OPTIONS=-O1"),
        ("TRITON_INTERPRET", "1", ""),
        ("TRITON_CACHE_DIR", "/cache", ""),
        ("TRITON_CACHE_AUTOTUNING", "1", ""),
        ("TRITON_PTXAS_PATH", "/torch/bin/ptxas", ""),
        ("MLIR_ENABLE_DUMP", "1", ""),
    ],
)
def test_only_switches_that_change_the_output_count(install, monkeypatch, name, value, shown):
    plain = install("site", WHEEL)
    monkeypatch.setenv(name, value)
    assert triton_build() == plain + shown


def test_any_value_fits_a_spool_file(install, monkeypatch):
    builds = set()
    for value in ("-O1 " * 900 + "a", "-O1 " * 900 + "b", "a\nb", "\udcff"):
        monkeypatch.setenv("PTXAS_OPTIONS", value)
        miss = Miss(Key("cpu", "toy", "{}", "source", install("site", WHEEL)), 1)
        builds.add(Miss.decode(miss.encode().encode()).key.build)
    assert len(builds) == 4


def test_versions_are_ordered_as_numbers():
    builds = [
        "none", "triton-3.3.1 (99999999) PTXAS_OPTIONS=9.9", "triton-3.9.0rc1", "triton-3.9.0",
        "pytorch_triton_rocm-3.9.1+git1a2b", "triton-3.10.0",
    ]  # fmt: skip
    assert all(build.version_of(a) < build.version_of(b) for a, b in pairwise(builds))
