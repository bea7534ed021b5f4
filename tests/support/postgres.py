"""A PostgreSQL server of the tests' own, on loopback. TUNER_TEST_POSTGRES names its bin folder."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import psutil

PASSWORD = "open sesame/@:%"


def is_available():
    return bool(os.environ.get("TUNER_TEST_POSTGRES"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Postgres:
    """Unless it is `durable`, it never waits for the disk."""

    def __init__(self, *, durable=False):
        self._programs, self._durable = Path(os.environ["TUNER_TEST_POSTGRES"]), durable
        # The server refuses to run as root.
        self._user = {"user": "postgres"} if os.geteuid() == 0 else {}
        self._numbers, self._process = itertools.count(), None
        self.port = free_port()

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="tuner-postgres-"))
        self.folder.chmod(0o711)  # it holds the socket file
        (self.folder / "password").write_text(PASSWORD)
        if self._user:
            for path in (self.folder, self.folder / "password"):
                shutil.chown(path, "postgres")
        options = ["-U", "tuner", "--pwfile=password", "-A", "md5", "-E", "UTF8", "--no-locale"]
        subprocess.run(
            [self._programs / "initdb", "--no-sync", *options, "data"],
            cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self._user,
        )  # fmt: skip
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        import psycopg

        place = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", self.folder]
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [self._programs / "postgres", *place, *["-F"] * (not self._durable)],
                cwd=self.folder, stderr=log, **self._user,
            )  # fmt: skip
        while True:
            try:
                return self.sql(self.url("postgres"), "SELECT 1")
            except psycopg.OperationalError:
                assert self._process.poll() is None, (self.folder / "log").read_text()
                time.sleep(0.05)

    def stop(self):
        """As `pg_ctl stop` does: open transactions are cut off."""
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def cpu_seconds(self):
        """Of the server and all its processes so far, those that have ended included."""
        server, seconds = psutil.Process(self._process.pid), 0.0
        for process in [*server.children(), server]:
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])
        return seconds

    def url(self, database, *, by_file=False):
        """`by_file` goes through the socket file, which other network namespaces can reach."""
        user = f"postgresql://tuner:{quote(PASSWORD, safe='')}"
        if by_file:
            return f"{user}@/{database}?host={self.folder}&port={self.port}"
        return f"{user}@127.0.0.1:{self.port}/{database}"

    def new_database(self, **how):
        name = f"fleet{next(self._numbers)}"
        self.sql(self.url("postgres"), f"CREATE DATABASE {name}")
        return self.url(name, **how)

    def new_schema(self):
        """As empty as a new database, and much quicker to make."""
        name = f"store{next(self._numbers)}"
        self.sql(self.url("postgres"), f"CREATE SCHEMA {name}")
        return f"{self.url('postgres')}?options=-csearch_path%3D{name}"

    @staticmethod
    def sql(url, query, *parameters):
        import psycopg

        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(query, parameters or None)
            return cursor.fetchall() if cursor.description else None
