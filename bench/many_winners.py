"""CPU time until the commands that read winners start to answer, and until they end.

python bench/many_winners.py [WINNERS]
"""

import os
import subprocess
import sys
import tempfile
from itertools import islice, product
from pathlib import Path

import psutil
from sqlalchemy import text

from tuner.core import registry
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.core.trial import Winner
from tuner.db import Store

TARGET = Target.parse("sm_90:132")
COMMANDS = (
    "list",
    "list --json",
    "export -",
    "report -",
    "daemon status",
    f"show linear m=16 n=128 k=4096 dtype=bf16 --target {TARGET}",
)
FIVE_TRIALS_EACH = """
INSERT INTO trials (id, round, phase, config, outcome, time_us, error, detail, card, at)
SELECT id, 1, 'search', config, 'ok', time_us, error, '', 'card', tuned_at
FROM winners, (VALUES (1), (2), (3), (4), (5))
"""


def fill(home: Home, count: int) -> None:
    """Layers of ten buckets, with a finished job for each winner."""
    linear, winners = registry.find("linear"), []
    for n, power in islice(product(range(1, count), range(10)), count):
        shape = linear.shape({"m": 2**power, "n": 64 * n, "k": 4096, "dtype": "bf16"})
        config = Config(linear.default(shape, TARGET))
        winners.append(Winner(Key.of(linear, shape, TARGET), config, 10.0, 12.0, 1e-3, "it won"))
    with Store(home) as store:
        store.queue.request([winner.key for winner in winners], anew=False)
        with store.database.write() as connection:
            store.results.put(connection, ((winner, ["m"]) for winner in winners))
            connection.execute(text("UPDATE jobs SET state = 'done'"))
            connection.execute(text(FIVE_TRIALS_EACH))


def measure(command: str, home: Home) -> tuple[float, float]:
    """The answer has started with its second line, since the first may be only a heading."""
    words = [sys.executable, "-m", "tuner", *command.split()]
    environment = {**os.environ, "TUNER_HOME": str(home.root)}
    child = subprocess.Popen(words, env=environment, stdout=subprocess.PIPE)
    assert child.stdout is not None
    child.stdout.readline()
    child.stdout.readline()
    first = sum(psutil.Process(child.pid).cpu_times()[:2])
    child.stdout.read()
    usage = os.wait4(child.pid, 0)[2]
    return first, usage.ru_utime + usage.ru_stime


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        fill(home, int(sys.argv[1]) if sys.argv[1:] else 100_000)
        for command in COMMANDS:
            first, whole = measure(command, home)
            print(f"{command}: starts after {first:.1f} s, ends after {whole:.1f} s", flush=True)


if __name__ == "__main__":
    main()
