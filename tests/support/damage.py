"""Harms each file of a home in turn: `python -m support.damage FOLDER up|down`.

It is a program of its own so that it can run without root's right to ignore file modes. Daemons,
applications and the doctor are forks of it, which spares each its imports.
"""

import fcntl
import json
import logging
import os
import pickle
import random
import shutil
import signal
import sqlite3
import sys
import tempfile
import traceback
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import tuner
from support.installation import until
from tuner.client.hold import Hold
from tuner.client.pinning import pin_snapshot
from tuner.client.servers import announce
from tuner.core import incidents, registry
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.miss import Miss, recording_folder
from tuner.core.snapshot import key_id, newest_snapshot
from tuner.core.space import Config, Override
from tuner.core.target import CPU
from tuner.core.trial import Winner
from tuner.daemon import control, service
from tuner.db import Store
from tuner.diagnosis import doctor, state

TOY = registry.find("toy")
KEYS = {n: Key.of(TOY, TOY.shape({"m": 8, "n": n}), CPU) for n in range(1, 41)}
BEST, BANNED = Config(step=2), Config(step=1)
WINNERS = {
    Winner(
        key, BEST, float(n), 50.0, 1e-4, "it was fastest", 45.0, (Override(5, 6, Config(step=0)),)
    )
    for n, key in KEYS.items()
}
HARMS = ("damage", "truncate", "delete", "lock", "forbid")
BRIEF_LOCKS = ("tuner.db", "tuner.db.lock", "locks/publish")
LONG_LOCKS = ("daemon.lock", "locks/*")  # which a running daemon holds itself
# Nothing reads what these hold, and SQLite makes its index again.
UNREAD = ("*.lock", "locks/*", "logs/*", "paused", "*.token", "tuner.db-shm")


def start(function, *arguments):
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        return pid, reader
    try:
        os.write(writer, pickle.dumps(function(*arguments)))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def forked(function, *arguments):
    pid, reader = start(function, *arguments)
    with os.fdopen(reader, "rb") as pipe:
        answer = pipe.read()
    assert os.waitpid(pid, 0)[1] == 0, f"{function.__name__} raised"
    return pickle.loads(answer)


@contextmanager
def daemon(home):
    def serve():
        with suppress(tuner.TunerError):  # as when its lock is deleted
            service.run(home, lambda: None, echo=False)

    pid, reader = start(serve)
    try:
        until(lambda: (facts := control.last_report(home)).get("pid") == pid and "devices" in facts)
        until(lambda: not [*home.spool.glob("*.json"), *home.root.glob("pending/*")])
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(reader)


def application(home):
    """Whether every winner is served, and what it was warned of."""
    warnings = []
    logging.getLogger("tuner").addFilter(lambda record: warnings.append(record.getMessage()))
    choices = {tuner.lookup("toy", m=8, n=n) for n in KEYS}
    tuner.lookup("toy", m=8, n=1000, device="gfx942:304")
    (hold := Hold(home)).acquire(0)
    announce("server"), pin_snapshot(home), hold.release()
    return choices == {(BEST, "tuned")}, warnings


def findings(home):
    state._HELD_SECONDS = 0.05
    return "\n".join(each.found for each in doctor.check_home(home) if each.level != "ok")


def stored(home):
    """What `tuner daemon start` does beside a daemon, and what the database then holds."""
    with Store(home, verify=True) as store:
        store.publisher.publish(verify=True)
        return set(store.results.winners()), store.results.bans(KEYS[1])


def fill(home):
    """It ends without closing the database, so the last winners are only in its log."""
    store, winners = Store(home), sorted(WINNERS, key=lambda winner: winner.time_us)
    store.results.revoke(Winner(KEYS[1], BANNED, 1.0, None, 0.0, ""))
    for batch in (winners[:20], winners[20:30], winners[30:]):
        with closing(sqlite3.connect(home.database)) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        with store.database.write() as connection:
            store.results.put(connection, [(winner, ["m"]) for winner in batch])
        store.publisher.publish()
    os._exit(0)


def make_template(home):
    home.create()
    home.paused.touch()
    home.settings.write_text("trials = 3\nwait_for_idle = false\n")
    with daemon(home):  # killed in the midst of its first snapshot, it would leave an incident
        until((home.snapshots / "current").exists)
    for partial in home.root.rglob(".*.tmp"):  # the kill may have cut a write short
        partial.unlink()
    os.waitpid(start(fill, home)[0], 0)
    assert forked(application, home) == (True, [])
    # Not the revoked key: its job stays queued in a paused home, and a report waits for that.
    report = Miss(KEYS[2], 1, cache="/nonexistent").encode()
    for path in (
        home.folder("pending") / key_id(KEYS[2]) / "report.json",
        recording_folder(home, KEYS[2]) / "miss.json",
    ):
        path.parent.mkdir(parents=True)
        path.write_text(report)


def apply(harm, path, draw, undo):
    size = path.stat().st_size
    if harm == "damage":
        with path.open("r+b") as file:
            file.seek(draw.randrange(size // 4096 or 1) * 4096)
            file.write(draw.randbytes(min(size, 4096) or 16))
    elif harm == "truncate":
        os.truncate(path, draw.randrange(size // 2 + 1))
    elif harm == "delete":
        with tempfile.TemporaryDirectory(dir=path.parent) as trash:  # at once, for a folder too
            path.rename(Path(trash, path.name))
    elif harm == "forbid":
        undo.callback(restore_mode, path, path.stat().st_mode)
        path.chmod(0)
    else:
        ready, told = os.pipe()
        pid, reader = start(hold_lock, path, told)
        undo.callback(lambda: (os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0)))
        os.close(told), os.read(ready, 1), os.close(ready), os.close(reader)


def restore_mode(path, mode):
    with suppress(FileNotFoundError):
        path.chmod(mode)


def hold_lock(path, told):
    descriptor = os.open(path, os.O_RDONLY)
    if path.name == "tuner.db":
        (database := sqlite3.connect(path, 60)).execute("BEGIN IMMEDIATE")
        assert database.in_transaction
    elif path.name != "daemon.lock" or not control.is_running(Home(path.parent)):
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    os.write(told, b"!")
    signal.pause()


def is_harmless(harm, name, home, is_up):
    """Whether no command could trip on it, so that the doctor has nothing to say."""
    if harm == "forbid":
        return False
    if harm == "lock":
        return str(name) not in BRIEF_LOCKS and (is_up or not any(map(name.match, LONG_LOCKS)))
    served = newest_snapshot(home).relative_to(home.root)
    if harm == "delete":
        needed = {"tuner.db", "tuner.db-wal", "snapshots", "snapshots/current", str(served)}
        return str(name) not in needed | ({"tuner.db-shm", "daemon.lock"} if is_up else set())
    # SQLite takes a log to end where it is damaged, and a live one is read only in part.
    return any(map(name.match, UNREAD)) or (is_up and name.match("tuner.db-wal"))


def run_case(template, home, name, harm, is_up):
    shutil.rmtree(home.root, ignore_errors=True)
    shutil.copytree(template.root, home.root)
    path, draw = home.root / name, random.Random(f"{name.parent} {name.suffix} {harm} {is_up}")
    with ExitStack() as running:
        if is_up:
            running.enter_context(daemon(home))
            if not path.exists():  # the daemon has taken it in
                return
        harmless = is_harmless(harm, name, home, is_up)
        with ExitStack() as undo:
            with suppress(FileNotFoundError):
                apply(harm, path, draw, undo)
            label = str(home.database if name.match("tuner.db-*") else path)

            def is_named_or_mended():
                found = forked(findings, home)
                if label in found:
                    return True
                if name.match("tuner.db*") and harm in ("damage", "truncate"):
                    return is_as_before(home)
                return is_up and is_mended(path, harm)

            assert harmless or (until(is_named_or_mended, 60) if is_up else is_named_or_mended())
            is_served, warnings = forked(application, home)
            assert is_served or warnings or not harmless
        if name.match("settings.toml"):
            path.unlink(missing_ok=True)
        if is_up and name.match("daemon.lock") and harm == "delete":
            until(lambda: "deleted" in home.log.read_text())
        if not is_up and not harmless and harm in ("damage", "delete"):
            running.enter_context(daemon(home))
        assert forked(stored, home) == (WINNERS, {BANNED: "revoked"})
        assert forked(application, home)[0]
        if name.match("tuner.db") and harm in ("truncate", "delete"):
            assert any("40 winners and 1 bans" in text for text in incidents.recent(home))


def is_as_before(home):
    """The harm fell on a page that is not in use, or that the log has a later copy of."""

    def read():
        return set(Store(home, read_only=True).results.winners())

    return forked(read) == WINNERS


def is_mended(path, harm):
    """The daemon has removed it or, if it is its report, written it again."""
    with suppress(OSError, ValueError):
        return "pid" in json.loads(path.read_bytes())
    return harm != "delete" and not path.exists()


def main(folder, is_up):
    home, template = Home(folder / "home"), Home(folder / "template")
    os.environ["TUNER_HOME"] = str(home.root)
    import alembic.command  # noqa: F401

    make_template(home)
    home.root.rename(template.root)
    stored(Home(folder / "scratch"))  # forks inherit what a first use imports
    service.detect = service.detect().copy
    draw, cases = random.Random(0), []
    served = template.snapshots, template.snapshots / "current", newest_snapshot(template)
    for path in sorted(template.root.rglob("*")):
        name = path.relative_to(template.root)
        harms = HARMS if path.is_file() else ("delete", "forbid")
        is_vital = name.parts[0].startswith(("tuner.db", "daemon")) or path in served
        if is_up and not is_vital:
            harms = draw.sample(harms, 1)
        cases += [(name, harm) for harm in harms]
    failed = []
    for name, harm in cases:
        try:
            run_case(template, home, name, harm, is_up)
        except AssertionError:
            failed.append(f"{harm} {name}")
            print(failed[-1], traceback.format_exc(), file=sys.stderr, flush=True)
    print(json.dumps({"harmed": sorted({name.parts[0] for name, _ in cases}), "failed": failed}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] == "up")
