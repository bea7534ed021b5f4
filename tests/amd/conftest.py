import os

import pytest
from support.amdgcn.process import CardProcess


@pytest.fixture(scope="session")
def card():
    """With the installed Triton."""
    with CardProcess() as process:
        yield process


@pytest.fixture(scope="session")
def card_on_triton38():
    if not (folder := os.environ.get("TUNER_TEST_TRITON38")):
        pytest.skip("TUNER_TEST_TRITON38 names no folder with Triton 3.8")
    with CardProcess(folder) as process:
        yield process
