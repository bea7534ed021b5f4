"""A real Ray cluster, in a network namespace that has nothing but loopback.

Left alone, Ray contacts outside addresses as it starts. So the head and every driver run in that
namespace, and nothing here starts Ray if it cannot be made.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.installation import Installation, is_alive

from tuner.devices import blind_environment

needs_ray = pytest.mark.skipif(
    not os.environ.get("TUNER_TEST_RAY"), reason="TUNER_TEST_RAY is not set"
)

_HEAD = """
import subprocess, sys
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
links = subprocess.check_output(["ip", "-o", "link", "show", "up"], text=True).splitlines()
assert [link.split()[1] for link in links] == ["lo:"], links
import ray
context = ray.init(
    "local", num_gpus=int(sys.argv[1]), num_cpus=0, include_dashboard=False,
    object_store_memory=80 * 2**20, _temp_dir=sys.argv[2],
)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


class Cluster:
    """Its node has a home of its own, which no driver shares. `variables` are the node's."""

    def __init__(self, gpus, **variables):
        self._gpus, self._variables = gpus, variables

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ray"))  # short: it will hold socket files
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.quiet = {
            "HOME": str(self.folder),
            "RAY_AUTH_MODE": "token",  # the head leaves one in HOME
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        self.home = self.folder / "node"
        environment = Installation(self.home, **self.quiet).environment
        for name in blind_environment():
            del environment[name]
        self._head = subprocess.Popen(
            ["unshare", "-rn", sys.executable, "-c", _HEAD, str(self._gpus), self.folder],
            env={**environment, **self._variables}, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            text=True,
        )  # fmt: skip
        self.address = self._head.stdout.readline().strip()
        assert self.address, "Ray did not start"
        return self

    def __exit__(self, *_):
        for process in [*self._processes(), psutil.Process(self._head.pid)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._head.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def driver(self, home, **variables):
        return _Driver(self._head.pid, home, **self.quiet, **variables)

    def actors(self):
        return self._running("ray::TunerActor")

    def timers(self):
        return self._running("tuner.worker.timer")

    def _running(self, words):
        found = []
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                found += [process] * (words in " ".join(process.cmdline()) and is_alive(process))
        return found

    def _processes(self):
        return psutil.Process(self._head.pid).children(recursive=True)


class _Driver(Installation):
    """An installation whose every process joins the cluster's namespace."""

    def __init__(self, head, home, **variables):
        super().__init__(home, **variables)
        self._enter = ["nsenter", "-t", str(head), "-U", "-n", "--preserve-credentials"]

    def spawn(self, *arguments, **variables):
        return subprocess.Popen(
            [*self._enter, sys.executable, *map(str, arguments)], text=True,
            env={**self.environment, **variables}, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        )  # fmt: skip
