"""How far one database goes: claims a second, and the time to claim and to publish. Needs no GPU.

    TUNER_TEST_POSTGRES=/usr/lib/postgresql/15/bin python bench/queue_scale.py

It starts a PostgreSQL of its own on loopback, with the default settings, so commits wait for the
disk. Without the variable it measures SQLite alone. Each claimer is a process with its own
connection, and the claims are checked: none may be made twice.
"""

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sqlalchemy import text

from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.trial import Outcome, Phase, Trial, Winner
from tuner.db import Store
from tuner.db.queue import ClaimFilter

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support import postgres

CLAIMERS, SECONDS, TRIALS = 64, 5.0, 40
TARGETS = ("gfx942:304", "sm_90:132")
CLAIMABLE = ClaimFilter(TARGETS[:1], "triton-3.6.0", ["source"])
CONFIG = Config(block_m=128, block_n=128, block_k=64, group_m=8, num_stages=3, num_warps=8)


def key(number: int) -> Key:
    shape = json.dumps({"m": 2 ** (number % 11), "n": 16 * (number // 11), "dtype": "bf16"})
    return Key(TARGETS[number % 2], "linear", shape, "source", CLAIMABLE.build)


def winner(of: Key) -> Winner:
    return Winner(of, CONFIG, 10.0, 12.0, 1e-3, "it beat the default in every round")


def fill(store: Store, rows: int) -> None:
    """That many queued jobs, half of them for another target, and as many winners."""
    store.queue.report({key(number): number % 997 for number in range(rows)}, {})
    with store.database.write() as connection:
        store.results.put(connection, [(winner(key(rows + n)), ["m"]) for n in range(rows)])
        if store.database.is_shared:
            connection.execute(text("ANALYZE"))  # as autovacuum would within a minute


def ms(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def latencies(store: Store, folder: Path) -> dict[str, float]:
    def claim() -> Any:
        return store.queue.claim("bench:0:0", CLAIMABLE)

    def first_publish(number: int) -> float:
        with Store(Home(folder / f"node{number}")) as node:
            return ms(node.publisher.publish)

    def next_publish() -> float:
        job = claim()
        store.results.promote(job, winner(job.key), ["m"])
        return ms(store.publisher.publish)

    store.publisher.publish()
    idle = CLAIMABLE._replace(targets=["gfx1100:70"])
    samples = {
        "claim, ms": [ms(claim) for _ in range(200)],
        "look at an empty queue, ms": [
            ms(lambda: store.queue.has_claimable(idle)) for _ in range(200)
        ],
        "publish nothing, ms": [ms(store.publisher.publish) for _ in range(200)],
        "publish one winner, ms": [next_publish() for _ in range(15)],
        "publish on a new node, ms": [first_publish(number) for number in range(3)],
    }
    return {name: statistics.median(times) for name, times in samples.items()}


def claimer(home: Home, whole_jobs: bool, gate: Any, results: Any) -> None:
    claimed = []
    with Store(home) as store:
        store.queue.has_claimable(CLAIMABLE)
        gate.wait()
        start = time.monotonic()
        while time.monotonic() < start + SECONDS and (
            job := store.queue.claim("bench:0:0", CLAIMABLE)
        ):
            claimed.append(job.id)
            for _ in range(TRIALS * whole_jobs):
                store.results.record(job, Trial(CONFIG, Phase.SEARCH, Outcome.OK, 10.0, 1e-3))
            if whole_jobs:
                store.results.promote(job, winner(job.key), ["m"])
        results.put((start, time.monotonic(), claimed))


def crowd(store: Store, *, whole_jobs: bool) -> tuple[int, float]:
    """How many jobs the claimers took, and in how many seconds."""
    with store.database.write() as connection:
        connection.execute(text("UPDATE jobs SET state = 'queued' WHERE state = 'running'"))
    store.database.close()  # no connection may cross a fork
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    arguments = store.home, whole_jobs, context.Barrier(CLAIMERS), results
    claimers = [context.Process(target=claimer, args=arguments) for _ in range(CLAIMERS)]
    for process in claimers:
        process.start()
    starts, ends, shares = zip(*(results.get(timeout=120) for _ in range(CLAIMERS)), strict=True)
    for process in claimers:
        process.join()
    claimed = [job for share in shares for job in share]
    if len(set(claimed)) != len(claimed):
        sys.exit("a job was claimed twice")
    return len(claimed), max(ends) - min(starts)


def measure(url: str, rows: int, server: Any = None) -> dict[str, float]:
    os.environ["TUNER_DATABASE_URL"] = url
    with tempfile.TemporaryDirectory() as folder, Store(Home(Path(folder))) as store:
        fill(store, rows)
        figures = latencies(store, Path(folder))
        for unit, whole_jobs in (("claims", False), (f"jobs of {TRIALS} trials", True)):
            spent = server and server.cpu_seconds()
            jobs, seconds = crowd(store, whole_jobs=whole_jobs)
            figures[f"{unit} a second"] = jobs / seconds
            if server:
                figures[f"{unit} a second of server CPU"] = jobs / (server.cpu_seconds() - spent)
        return figures


def report(name: str, new_url: Callable[[], str], server: Any = None) -> None:
    for rows in (10_000, 100_000):
        print(f"{name}, {rows:,} rows, {CLAIMERS} claimers")
        for figure, value in measure(new_url(), rows, server).items():
            print(f"  {figure:44}{value:10.1f}", flush=True)


def main() -> None:
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    if postgres.is_available():
        with postgres.Postgres(durable=True) as server:
            report("PostgreSQL", server.new_database, server)
    with tempfile.TemporaryDirectory() as folder:
        report("SQLite", lambda: f"sqlite:///{tempfile.mkdtemp(dir=folder)}/tuner.db")


if __name__ == "__main__":
    main()
