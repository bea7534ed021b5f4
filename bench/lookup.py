"""What `tuner.lookup` costs with 1,000 and with 100,000 winners stored. Needs no GPU.

    python bench/lookup.py

Each figure is the median over fresh processes, which take turns between the two homes. The
baseline is one SELECT by primary key through `sqlite3`, on the smaller snapshot.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tuner.core import registry
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.target import Target
from tuner.core.trial import Winner
from tuner.db import Store

TARGET = "gfx942:304"
_PROCESSES = 9
_MEASURE = f"""
import json, sys, time, timeit
start = time.perf_counter()
import tuner
imported = time.perf_counter()
def hit(): return tuner.lookup("linear", m=16, n=4096, k=4096, dtype="bf16", device="{TARGET}")
assert hit().source == "tuned"
first = time.perf_counter()
assert not {{"torch", "triton", "sqlalchemy"}} & set(sys.modules)

import sqlite3
snapshot = sqlite3.connect(sys.argv[1])
key = snapshot.execute("SELECT id FROM winners").fetchone()
def select(): return snapshot.execute("SELECT config FROM winners WHERE id = ?", key).fetchone()
def us(call): return min(timeit.repeat(call, number=20_000, repeat=5)) / 20_000 * 1e6
print(json.dumps({{
    "import, ms": 1e3 * (imported - start), "first lookup, ms": 1e3 * (first - imported),
    "hit, us": us(hit), "SELECT, us": us(select),
}}))
"""


def fill(home: Home, count: int) -> Path | None:
    linear, target = registry.find("linear"), Target.parse(TARGET)
    winners = []
    for index in range(count):
        fields = {
            "m": 2 ** (index % 10),
            "n": 4096 + 16 * (index // 10),
            "k": 4096,
            "dtype": "bf16",
        }
        shape = linear.shape(fields)
        winner = Winner(Key.of(linear, shape, target), linear.default(shape, target), 1, 1, 0, "")
        winners.append((winner, ["m"]))
    with Store(home) as store:
        with store.database.write() as connection:
            store.results.put(connection, winners)
        store.publisher.publish()
        return store.publisher.current()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        homes = {count: Home(Path(scratch, str(count))) for count in (1_000, 100_000)}
        baseline, _ = (fill(home, count) for count, home in homes.items())
        runs: dict[int, list[dict[str, float]]] = {count: [] for count in homes}
        for _ in range(_PROCESSES):
            for count, home in homes.items():
                command = [sys.executable, "-c", _MEASURE, str(baseline)]
                environment = {**os.environ, "TUNER_HOME": str(home.root)}
                runs[count].append(json.loads(subprocess.check_output(command, env=environment)))
    for count, rows in runs.items():
        medians = (f"{name} {statistics.median(row[name] for row in rows):.2f}" for name in rows[0])
        print(f"{count:>7} winners:", *medians, sep="  ")


if __name__ == "__main__":
    main()
