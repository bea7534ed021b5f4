import pytest

from tuner.core.home import Home
from tuner.db import Store


@pytest.fixture
def store(site):
    """The database of `site`."""
    with Store(Home(site.home)) as opened:
        yield opened


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        path = tmp_path / "files" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file
