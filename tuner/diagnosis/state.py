"""The doctor's checks of what is in a home. They name each file at fault, and change nothing."""

import fcntl
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from tuner.core import incidents, server_records
from tuner.core.build import triton_build
from tuner.core.errors import TunerError, summary
from tuner.core.files import read_regular, try_lock
from tuner.core.home import Home
from tuner.core.miss import RECORDED_MISS, Miss
from tuner.core.snapshot import POINTER, newest_snapshot, snapshots_in
from tuner.daemon import control
from tuner.db import recovery, schema
from tuner.db.engine import Database, database_url
from tuner.db.publisher import Feed
from tuner.db.salvage import is_intact, stamp_of
from tuner.db.store import lock_of, unwritable_part
from tuner.diagnosis.software import Finding
from tuner.settings import Settings

_MAX_LISTED = 10  # findings of one check
_MAX_JSON_BYTES = 32 * 2**20
_HELD_SECONDS = 2.0  # a lock that is held for longer is not just in use
_FOLDERS = (
    "autotuned", "budgets", "cache", "devices", "holds", incidents.FOLDER, "locks", "logs",
    "pending", "pinned", "races", "recordings", "replaced", server_records.FOLDER, "snapshots",
    "spool",
)  # fmt: skip
_FILES = ("daemon.*", "tuner.db*", "settings.toml", "locks/*", "logs/*", "snapshots/*")
_OPENED_FOR_WRITING = ("*.lock", "tuner.db", "tuner.db-*", "locks/*", "logs/daemon.log")
_START = "tuner daemon start"


def check(home: Home) -> Iterator[Finding]:
    checks: dict[str, Callable[[Home], Iterator[Finding]]] = {
        "files": _check_access, "settings": _check_settings, "database": _check_database,
        "snapshots": _check_snapshots, "contents": _check_contents, "locks": _check_locks,
        "repairs": _check_incidents, "daemon": _check_daemon,
    }  # fmt: skip
    for name, run in checks.items():
        found: list[Finding] = []
        try:
            found.extend(run(home))
        except (TunerError, OSError) as error:
            found.append(Finding(name, "problem", summary(error), "mend what that names"))
        found.sort(key=lambda finding: finding.level != "problem")
        yield from found[:_MAX_LISTED]
        if more := found[_MAX_LISTED:]:
            yield more[0]._replace(found=f"and {len(more)} more")


def _check_access(home: Home) -> Iterator[Finding]:
    """A home that is read-only as a whole has a finding of its own."""
    is_writable = os.access(home.root, os.W_OK)
    remedy = "run the daemon and the applications as one user, and give it the file (chown, chmod)"
    for path in _walk(home.root):
        name, is_folder = path.relative_to(home.root), os.path.isdir(path)  # noqa: PTH112
        is_written = is_folder or any(map(name.match, _OPENED_FOR_WRITING))
        if str(name) in _FOLDERS and not is_folder:
            yield Finding("files", "problem", f"{path} is not a folder", "remove it")
        elif not os.access(path, os.R_OK | os.X_OK * is_folder):
            if os.path.lexists(path):
                yield Finding("files", "problem", f"{path} cannot be read", remedy)
        elif any(map(name.match, _FILES)) and name.parts[0] != "cache" and not path.is_file():
            if path.exists():
                yield Finding("files", "problem", f"{path} is not a file", "remove it")
        elif is_writable and is_written and not os.access(path, os.W_OK) and path.exists():
            yield Finding("files", "problem", f"{path} cannot be written", remedy)


def _walk(root: Path) -> Iterator[Path]:
    """The home, and what tuner keeps in it. It may hold other things too."""
    if root.is_dir():
        yield root
    for folder, subfolders, names in os.walk(root):
        if is_top := folder == str(root):
            names = [
                n for n in subfolders + names if n in _FOLDERS or any(map(Path(n).match, _FILES))
            ]
            subfolders[:] = [name for name in subfolders if name in _FOLDERS]
        yield from (Path(folder, name) for name in (names if is_top else subfolders + names))


def _check_settings(home: Home) -> Iterator[Finding]:
    if home.settings.is_file():
        Settings.load(home)
        yield Finding("settings", "ok", str(home.settings))
    elif not home.settings.exists():
        Settings.load(home)  # for the variables that go with it


def _check_database(home: Home) -> Iterator[Finding]:
    with closing(Database(database_url(home), read_only=True)) as database:
        if (file := database.file) is not None:
            if problem := recovery.problem(database, file, home, verify=True):
                remedy = f"{_START}, which rebuilds it from the snapshots"
                yield Finding("database", "problem", f"{file} {problem}", remedy)
                return
            if recovery.is_empty(file):
                return
            if not unwritable_part(file) and _is_write_locked(file):
                found = f"another process keeps {file} locked"
                yield Finding("database", "problem", found, "end that process")
                return
        is_current = schema.is_current(database)  # a server is first reached here
        yield Finding("database", "ok", database.name)
        if is_current and (stamp := Feed(database).stamp())[1]:
            served = snapshots_in(home.snapshots)[:1]
            if stamp not in map(stamp_of, served):
                found = f"{home.snapshots} lacks the database's latest winners or bans"
                yield Finding("snapshots", "warning", found, _START)


def _is_write_locked(file: Path) -> bool:
    """Without a log, nobody has it open."""
    if not Path(f"{file}-wal").exists():
        return False
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", _HELD_SECONDS, uri=True)) as probe:
            probe.execute("BEGIN IMMEDIATE")
    except sqlite3.Error as error:
        return "locked" in str(error)
    return False


def _check_snapshots(home: Home) -> Iterator[Finding]:
    remedy, paths, served = f"{_START}, which writes it again", snapshots_in(home.snapshots), None
    try:
        served = newest_snapshot(home)
    except (OSError, ValueError) as error:
        if paths or not isinstance(error, FileNotFoundError | NotADirectoryError):
            found = f"{home.snapshots / POINTER} is damaged or missing"
            yield Finding("snapshots", "problem", found, remedy)
    if served and not is_intact(served):
        found = f"{served}, which {home.snapshots / POINTER} names, is damaged or missing"
        yield Finding("snapshots", "problem", found, remedy)
    for path in (*paths, *snapshots_in(home.root / "pinned")):
        if path != served and not is_intact(path) and path.exists():
            yield Finding("snapshots", "warning", f"{path} is damaged", "remove it")


def _check_contents(home: Home) -> Iterator[Finding]:
    def read_json(path: Path) -> object:
        return json.loads(read_regular(path, _MAX_JSON_BYTES)) is not None

    readers: dict[str, tuple[Callable[[Path], object], str]] = {
        "spool/[!.]*.json": (Miss.read, "the application reports its miss again"),
        "pending/*/*.json": (Miss.read, "the application reports its miss again"),
        f"recordings/[!.]*/{RECORDED_MISS}": (Miss.read, "the next miss is recorded"),
        "recordings/[!.]*/call.json": (read_json, "the next miss is recorded"),
        "autotuned/*/[!.]*.json": (read_json, "an application's next start writes it again"),
        "servers/[!.]*.json": (server_records.read_record, "`status` leaves that process out"),
        "devices/[!.]*.json": (read_json, "the devices are detected again"),
        "cache/*/*.json": (read_json, "with its folder; the candidate is compiled again"),
        control.report_file(home).name: (read_json, "a daemon writes it again"),
    }
    for pattern, (read, then) in readers.items():
        for path in home.root.glob(pattern):
            with suppress(OSError, ValueError, RecursionError):
                if read(path):
                    continue
            if os.access(path, os.R_OK):  # else it is gone, or has a finding already
                found = f"{path} is damaged, or is from a later release"
                yield Finding("contents", "warning", found, f"remove it: {then}")


def _check_locks(home: Home) -> Iterator[Finding]:
    """Timing and compiling hold their locks for long, so those count only without a daemon."""
    brief = [lock_of(home.database), home.root / "locks" / "publish"]
    others = [] if control.is_running(home) else sorted(home.root.glob("locks/*"))
    held, deadline = list(dict.fromkeys(brief + others)), time.monotonic() + _HELD_SECONDS
    while (held := list(filter(_is_held, held))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for path in held:
        found, remedy = f"another process keeps {path} locked", "end it, unless it is at work"
        yield Finding("locks", "problem" if path in brief else "warning", found, remedy)


def _is_held(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        return not try_lock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def _check_incidents(home: Home) -> Iterator[Finding]:
    remedy = f"find what caused it, and then remove {home.root / incidents.FOLDER}"
    return (Finding("repairs", "warning", text, remedy) for text in incidents.recent(home)[::-1])


def _check_daemon(home: Home) -> Iterator[Finding]:
    facts, is_running = control.last_report(home), control.is_running(home)
    if home.paused.exists():
        yield Finding("daemon", "warning", f"{home.paused} pauses tuning", "tuner daemon resume")
    for error in facts.get("errors", []):
        yield Finding("daemon", "problem", error, f"see {home.log}")
    if is_running and control.find_process(home) is None:
        found = f"{control.lock_file(home)} is locked by no daemon that can be seen from here"
        yield Finding(
            "daemon", "warning", found, "end its holder, unless it is another container's"
        )
    theirs = facts.get("triton")
    if not is_running:
        found = f"none holds {control.lock_file(home)}, so misses wait"
        yield Finding("daemon", "warning", found, _START)
    elif theirs is None:
        found = f"it is starting, or {control.report_file(home)} is damaged or missing"
        yield Finding("daemon", "warning", found, "if that lasts, stop it and start it again")
    elif theirs != triton_build():
        found = f"the daemon runs on {theirs}, and this environment on {triton_build()}"
        remedy = "tuner daemon stop, then start it from the server's environment"
        yield Finding("daemon", "problem", found, remedy)
    else:
        yield Finding("daemon", "ok", f"it runs on {theirs}")
