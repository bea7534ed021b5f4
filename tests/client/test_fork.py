"""Threads and forks: none waits for another's I/O, and no child hangs or loses a miss."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tuner
from tuner.client import fork_guard, reporter, session, snapshot
from tuner.core.home import Home
from tuner.db import Store

_HANG_SECONDS = 60  # only keeps a failure from hanging


def ask(n):
    return tuner.lookup("linear", m=16, n=n, k=64, dtype="bf16", device="gfx942:304")


@pytest.mark.parametrize(
    ("owner", "name"),
    [(reporter, "write_atomically"), (session, "served_snapshot"), (snapshot.Snapshot, "_connect")],
)
def test_a_lookup_does_not_wait_for_another_thread_s_io(site, monkeypatch, owner, name):
    monkeypatch.setenv("TUNER_HOME", str(site.home))
    monkeypatch.setattr("tuner.client.lookup._selectors", {})
    with Store(Home(site.home)) as store:
        store.publisher.publish()
    stalled, resume, real = threading.Event(), threading.Event(), getattr(owner, name)

    def stall_once(*arguments, **keywords):
        if not stalled.is_set():
            stalled.set()
            resume.wait()
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, stall_once)
    with ThreadPoolExecutor(2) as threads:
        try:
            slow = threads.submit(ask, 1)
            assert stalled.wait(_HANG_SECONDS)
            for n in (1, 2):
                assert threads.submit(ask, n).result(_HANG_SECONDS).source == "default"
        finally:
            resume.set()
        assert slow.result().source == "default"
    assert len(list(site.home.glob("spool/*.json"))) == 2


def test_the_guard_is_shared_and_reentrant():
    def enter():
        with fork_guard(), fork_guard():
            return True

    with ThreadPoolExecutor(1) as thread, fork_guard():
        assert enter() and thread.submit(enter).result(_HANG_SECONDS)


def test_a_fork_waits_for_holders_and_blocks_nobody_meanwhile(site):
    done = site.python("""
        import logging, os, threading, time
        from tuner.client import fork, fork_guard

        def say(word):
            with fork_guard():
                print(word, flush=True)

        def hold():
            with fork_guard():
                held.set()
                while not fork._guard._forking:
                    time.sleep(0.01)
                logging.getLogger("needs the lock that logging takes for a fork")
                (other := threading.Thread(target=say, args=["other"])).start()
                other.join()
                say("holder")

        held = threading.Event()
        threading.Thread(target=hold).start()
        held.wait()
        with fork_guard():
            if os.fork() == 0:
                say("child")
                os._exit(0)
        os.wait()
    """)
    assert (done.stdout.split(), done.stderr) == (["other", "holder", "child"], "")


def test_a_holder_that_waits_for_the_fork_is_no_deadlock(site):
    done = site.python("""
        import os, threading
        from tuner.client import fork, fork_guard

        fork._MAX_FORK_WAIT_SECONDS = 0.1
        with fork_guard():
            thread = threading.Thread(target=lambda: os.fork() or os._exit(0))
            thread.start(), thread.join()
    """)
    assert "forking while another thread is inside tuner" in done.stderr


def test_children_of_multiprocessing_lose_no_misses(site):
    site.python("""
        import multiprocessing, tuner
        from tuner.client import reporter

        def miss(first):
            for n in range(first, first + 5):
                reporter.submit(lambda n=n: tuner.lookup("toy", m=1, n=n, device="cpu"))

        reporter._DELAY_SECONDS = 3600
        context = multiprocessing.get_context("fork")
        miss(0)
        child = context.Process(target=miss, args=[10])
        child.start(), child.join()
        with context.Pool(2) as pool:  # which ends with `terminate`
            pool.map(miss, [20, 30])
    """)
    assert len(list(site.home.glob("spool/*.json"))) == 20


@pytest.mark.slow
def test_a_child_forked_during_interpreted_calls_can_make_its_own(site):
    done = site.python("""
        import os, signal, threading, torch
        from tuner import kernels

        x, running, stop = torch.ones(4, 32), threading.Event(), threading.Event()

        def churn():
            while not stop.is_set():
                kernels.linear(x, x)
                running.set()

        for _ in range(2):
            threading.Thread(target=churn).start()
        running.wait()
        for _ in range(3):
            if os.fork() == 0:
                signal.alarm(120)
                print(kernels.linear(x, x).sum().item(), flush=True)
                os._exit(0)
            os.wait()
        stop.set()
    """)
    assert done.stdout.split() == ["512.0"] * 3
