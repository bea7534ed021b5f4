"""The application's side, against snapshots that a real store has published."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.installation import finish

import tuner
from tuner.client import RECHECK_SECONDS
from tuner.core import registry
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.miss import MAX_SPOOL_FILES
from tuner.core.trial import Winner
from tuner.db import Store

LINEAR = registry.find("linear")
MI300X = "gfx942:304"


def fields(m=16, n=4096, k=4096):
    return {"m": m, "n": n, "k": k, "dtype": "bf16"}


def publish(site, target=MI300X, config=None, **sizes):
    """Store a winner that differs from the default, and return its config."""
    shape, target = LINEAR.shape(fields(**sizes)), tuner.Target.parse(target)
    config = LINEAR.default(shape, target).but(**config or {"split_k": 7})
    with Store(Home(site.home)) as store:
        with store.database.write() as connection:
            winner = Winner(Key.of(LINEAR, shape, target), config, 1.0, 2.0, 0.0, "")
            store.results.put(connection, [(winner, ["m"])])
        store.publisher.publish()
    return config


@pytest.fixture
def ask(site, monkeypatch):
    """Lookups in this process, from the site's home. With no library, neighbours are borrowed."""
    from tuner.client import lookup as module

    monkeypatch.setenv("TUNER_HOME", str(site.home))
    monkeypatch.setenv("TUNER_BACKENDS", "triton")
    monkeypatch.setattr(module, "_selectors", {})
    return lambda device=MI300X, **sizes: tuner.lookup("linear", **fields(**sizes), device=device)


def test_a_bucket_shares_a_winner_and_neighbours_borrow_it(site, ask):
    near, far = publish(site), publish(site, n=512, k=128, config={"block_n": 32, "num_warps": 2})
    assert ask(m=9) == ask(m=16) == (near, "tuned")
    assert ask(m=17) == ask(n=4000) == ask(device="gfx942:80") == (near, "nearest")
    assert ask(n=500, k=128) == (far, "nearest")
    assert ask(m=4096).source == ask(device="gfx1100:96").source == "default"


def test_without_a_winner_to_trust_linear_gets_the_vendor_s_library(site, ask, monkeypatch):
    monkeypatch.delenv("TUNER_BACKENDS")
    winner, blas = publish(site), ({"backend": "blas"}, "default")
    assert ask(m=1) == ask(device="gfx942:80") == (winner, "nearest")
    assert ask(m=17) == ask(n=4000) == ask(device="gfx1100:96") == blas
    assert ask(device="cpu").config.backend == "triton"
    assert tuner.lookup("linear", **fields(), quant="fp8", device=MI300X).config.backend == "triton"


def test_a_borrowed_config_obeys_the_shape(site, ask):
    publish(site, "sm_90:132", {"schedule": "descriptors"})
    assert ask("sm_90:132", k=4000).source == "nearest"
    assert ask("sm_90:132", k=4001).source == "default"


@pytest.mark.parametrize(
    ("mode", "first", "later", "reports"),
    [
        ("live", "tuned", "tuned", 1),
        ("frozen", "tuned", "nearest", 1),
        ("off", "default", "default", 0),
    ],
)
def test_modes(site, ask, monkeypatch, mode, first, later, reports):
    monkeypatch.setenv("TUNER_MODE", mode)
    publish(site)
    assert ask().source == first
    ask(n=2048)
    publish(site, n=2048)
    time.sleep(2 * RECHECK_SECONDS)
    assert ask(n=2048).source == later
    assert len(list(site.home.glob("spool/*.json"))) == reports


@pytest.mark.slow
def test_threads_get_whole_answers_while_snapshots_change(site, ask):
    config = publish(site)

    def look(thread):
        return {ask(n=4096 + (thread + step) % 300).config for step in range(900)}

    with ThreadPoolExecutor(6) as threads:
        seen = threads.map(look, range(6))
        for step in range(1, 6):
            publish(site, n=4096 + step)
        assert set().union(*seen) == {config}


def test_a_forked_child_follows_new_winners(site):
    publish(site)
    application = site.spawn(
        "-c",
        f"""
import os, sys, threading, time, tuner
def ask(n): return tuner.lookup("linear", m=16, n=n, k=4096, dtype="bf16", device="{MI300X}").source
def churn():
    for n in range(5000, 5600): ask(n)
threading.Thread(target=churn).start()
while "tuner.kernels" not in sys.modules: time.sleep(0.0001)  # its first lookup is under way
if os.fork() == 0:
    import signal; signal.alarm(60)
    print(ask(4096), ask(64), flush=True)
    sys.stdin.readline()
    time.sleep(1)
    print(ask(64), flush=True)
    os._exit(0)
os.wait()
""",
        TUNER_BACKENDS="triton",
    )
    assert application.stdout.readline() == "tuned nearest\n"
    publish(site, n=64)
    assert finish(application).stdout == "tuned\n"


def test_a_lookup_loads_nothing_heavy(site):
    publish(site, "cpu")
    loaded = site.python("""
        import sys, tuner
        assert tuner.lookup("linear", m=16, n=4096, k=4096, dtype="bf16").source == "tuned"
        print(*sys.modules)
    """).stdout.split()
    assert not {"torch", "triton", "sqlalchemy", "numpy", "click", "rich"} & set(loaded)


def _spoil_snapshot(home):
    for snapshot in home.glob("snapshots/*.sqlite"):
        snapshot.write_bytes(snapshot.read_bytes()[:5000] + random.Random(0).randbytes(30_000))


def _block_spool(home):
    """As a read-only or full disk would, and for root too."""
    (home / "spool").write_text("")


def _spoil_pointer(home):
    (home / "snapshots" / "current").write_bytes(b"\xff\0../..")


@pytest.mark.parametrize("harm", [_spoil_snapshot, _block_spool, _spoil_pointer])
def test_a_broken_home_costs_one_warning(site, harm):
    publish(site, "cpu")
    harm(site.home)
    done = site.python("""
        import tuner
        for n in range(1, 50):
            assert tuner.lookup("linear", m=16, n=n, k=4096, dtype="bf16").config
    """)
    assert len(done.stderr.splitlines()) == 1


def test_misses_go_on_after_the_home_is_deleted(site):
    site.python("""
        import os, shutil, tuner
        tuner.lookup("toy", m=1, n=1)
        shutil.rmtree(os.environ["TUNER_HOME"])
        tuner.lookup("toy", m=1, n=2)
    """)
    assert len(list(site.home.glob("spool/*.json"))) == 1


@pytest.mark.slow
def test_distinct_shapes_leave_memory_and_spool_bounded(site):
    shapes = int(os.environ.get("TUNER_TEST_SHAPES", 70_000))
    done = site.python(f"""
        import sys, tuner
        def most_blocks(sizes):
            most = 0
            for n in sizes:
                tuner.lookup("toy", m=1, n=n, device="cpu")
                most = max(most, sys.getallocatedblocks()) if n % 256 == 0 else most
            return most
        print(most_blocks(range(20_000)), most_blocks(range(20_000, {shapes})))
    """)
    early, late = map(int, done.stdout.split())
    assert late < 1.1 * early
    assert len(list(site.home.glob("spool/*"))) == MAX_SPOOL_FILES


def test_a_launch_s_reports_are_written_while_it_runs_at_exit_and_after_a_fork(site):
    done = site.python("""
        import os, threading
        from tuner.client import reporter

        def report(word):
            reporter.submit(lambda: print(word, threading.current_thread().name, flush=True))

        def in_the_background(word):
            done = threading.Event()
            report(word), reporter.submit(lambda: 1 / 0), reporter.submit(done.set), done.wait()

        report("first"), in_the_background("second")
        if os.fork() == 0:
            report("forked"), in_the_background("child")
            os._exit(0)
        os.wait()
        report("last")
    """)
    assert done.stdout.split()[::2] == ["first", "second", "forked", "child", "last"]
    assert done.stdout.split()[1:8:2] == ["MainThread", "tuner-misses"] * 2
