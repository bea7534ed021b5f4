"""A home with the real command, daemon and applications around it, each in its own process."""

import json
import os
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from tuner.devices import blind_environment

ROOT = Path(__file__).resolve().parents[2]
PLUGINS = ROOT / "tests" / "support" / "plugins"  # registers the Tunables `toy` and `planted`
_PATCHED = """
from unittest.mock import patch
from tuner.cli import main
for name, value in {!r}.items():
    patch(name, value).start()
main()
"""


def until(condition, seconds=120):
    """What `condition` returns once that is true. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


class Installation:
    """It sees no GPU unless `on_gpu`. Leaving the `with` block stops its daemon."""

    def __init__(self, home, *, on_gpu=False, **variables):
        self.home = Path(home)
        paths = [str(ROOT), str(PLUGINS), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = {
            **os.environ,
            **({} if on_gpu else {**blind_environment(), "TRITON_INTERPRET": "1"}),
            "TUNER_HOME": str(home),
            "PYTHONPATH": os.pathsep.join(paths),
            **variables,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if (self.home / "daemon.lock").exists():
            self.run("daemon stop", status=None)

    def configure(self, **settings):
        self.home.mkdir(parents=True, exist_ok=True)
        lines = (f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
        (self.home / "settings.toml").write_text("".join(lines))

    def spawn(self, *arguments, **variables):
        """Python with these arguments."""
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)], env={**self.environment, **variables},
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
        )  # fmt: skip

    def spawn_patched(self, words, constants):
        """The `tuner` command, with other values for `constants`, such as the length of a wait."""
        return self.spawn("-c", _PATCHED.format(constants), *words.split())

    def run(self, words, *others, status=0, **variables):
        """The `tuner` command: `words` are split at spaces, `others` are not."""
        return finish(self.spawn("-m", "tuner", *words.split(), *others, **variables), status)

    def json(self, words, *others, **variables):
        return json.loads(self.run(words, *others, "--json", **variables).stdout)

    def refusal(self, words, *others, status=2, **variables):
        """The one line with which a command fails."""
        (line,) = self.run(words, *others, status=status, **variables).stderr.splitlines()
        return line

    def python(self, code, **variables):
        return finish(self.spawn("-c", textwrap.dedent(code), **variables), 0)

    def miss(self, kernel, **fields):
        """Look a shape up as an application would. Returns the source of its config."""
        code = f"import tuner; print(tuner.lookup({kernel!r}, **{fields!r}).source)"
        return self.python(code).stdout.strip()

    def sql(self, query, *parameters):
        """It makes no database: an empty one would race with that of a process that is starting."""
        uri = f"{(self.home / 'tuner.db').as_uri()}?mode=rw"
        with closing(sqlite3.connect(uri, timeout=30, uri=True)) as database, database:
            return database.execute(query, parameters).fetchall()

    def report(self):
        """What the daemon last said of itself."""
        return json.loads((self.home / "daemon.json").read_text())

    def daemon(self):
        return psutil.Process(self.report()["pid"])

    def workers(self):
        with suppress(psutil.NoSuchProcess):
            return [child for child in self.daemon().children(recursive=True) if is_alive(child)]
        return []


def finish(process, status=0):
    stdout, stderr = process.communicate()
    assert status is None or process.returncode == status, f"{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
