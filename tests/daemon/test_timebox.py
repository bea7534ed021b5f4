"""Tuning within a server's time limit."""

import pytest
from support.installation import ROOT

pytestmark = pytest.mark.slow

START = """
import time
from tuner.core import registry
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.daemon.foreground import unfinished
from tuner.daemon.pace import Pace
from tuner.daemon.timebox import timebox
from tuner.db import Store
from tuner.devices import detect
from tuner.settings import Settings

home, devices, far = Home.from_environment(), detect(), time.monotonic() + 3600
store, settings, show = Store(home), Settings.load(home), lambda progress: None

def keys_of(kernel, *shapes):
    tunable = registry.find(kernel)
    return [Key.of(tunable, tunable.shape(each), devices[0].target) for each in shapes]

def phases(key):
    return {trial.phase.value for trial in store.results.trials(key)}

def searched(key):
    return [trial.config for trial in store.results.trials(key) if trial.phase == "search"]
"""


def test_every_shape_gets_a_winner_before_any_is_searched_in_full(site):
    code = """
first, second = keys = keys_of("toy", {"m": 1, "n": 1}, {"m": 1, "n": 2})
with timebox(store, settings, devices, keys, {}, seconds=60) as box:
    box.cover(keys, {}, keys, far, show)
    assert [searched(key) for key in keys] == [[{"step": 0}]] * 2
    assert phases(second) == {"search", "final", "audit"}
    assert len(store.results.winners_of(keys)) == 2 and unfinished(store, keys) == keys
    box.refine([first], far, show)
    assert store.results.winner(first).config == {"step": 2}
    assert unfinished(store, keys) == [second]

# Time runs out as a search gets its first result. It still meets the default, in a final.
running, waiting = keys = keys_of("toy", {"m": 2, "n": 1}, {"m": 1, "n": 4})
Pace.is_closing = property(lambda _: bool(store.results.trials(running)))
with timebox(store, settings, devices, keys, {}, seconds=3600) as box:
    box.cover(keys, {}, keys, far, show)
assert searched(running) == [{"step": 2}, {"step": 0}], searched(running)
assert store.results.winner(running).default_us and "audit" in phases(running)
assert not phases(waiting) and unfinished(store, keys) == keys
assert store.queue.find(keys)[running].state == "queued"  # for a daemon
"""
    site.python(START + code)


def test_later_starts_go_on_with_hurried_winners(site):
    code = """
from contextlib import suppress
from unittest.mock import patch
from tuner.cli.prepare import tune
from tuner.daemon.timebox import Timebox
from tuner.integrations.engines.budget import Budget

keys = keys_of("toy", {"m": 1, "n": 1}, {"m": 1, "n": 2})

def start(seconds):
    now = time.monotonic()
    tune(home, [(key, [], None) for key in keys], 0, 1, now, [seconds, now + seconds, seconds / 2])

with patch.object(Timebox, "refine", side_effect=SystemExit), suppress(SystemExit):
    start(60)
assert len(store.results.winners_of(keys)) == 2 and unfinished(store, keys) == keys
budget = Budget(home, keys, 60)
assert (budget.unfinished, budget.seconds_left(2)) == (2, 60)

budget.spend(2)
start(110)  # what it adds is less than what it leaves for races
assert not unfinished(store, keys)
"""
    site.python(START + code)


def test_a_longer_time_is_advised_for_what_is_left_beside_a_failed_search(site):
    code = """
from unittest.mock import patch
from tuner.cli.prepare import tune
from tuner.daemon.timebox import Timebox
from tuner.integrations.engines.budget import Budget

keys = keys_of("toy", {"m": 1, "n": 1}, {"m": 1, "n": 2, "trouble": "always_wrong"})
with patch.object(Timebox, "refine"):
    tune(home, [(key, [], None) for key in keys], 0, 1, time.monotonic(), [3600, far, 0])
assert not Budget(home, keys, 3600).is_stuck
"""
    site.configure(job_seconds=3600)  # so that the first pass tries only seeds
    line = site.python(START + code).stdout.splitlines()[-1]
    assert line.startswith("1 of 2 shapes are tuned, 1 of them without a full search; 1 search")
    assert "no config works" in line and line.endswith("a longer time goes on with the rest")


def test_idle_compilers_take_the_seeds_of_jobs_yet_to_start(gpu_site):
    gpu_site.configure(compile_workers=2)
    code = """
from support.installation import until

job, later = keys_of("stocked", {"m": 1}) + keys_of("fragile", {"n": 1})
with timebox(store, settings, devices, [job], {}, seconds=1) as box:
    box.cover([job], {}, [later], far, show)
    until(lambda: len(list(home.root.glob("cache/step-*"))) == 2)  # leaving stops the compilers
"""
    gpu_site.python(START + code, PYTHONPATH=f"{gpu_site.environment['PYTHONPATH']}:{ROOT}/tests")
    assert {path.name for path in gpu_site.home.glob("cache/step-*")} == {"step-0", "step-1"}
