"""Keeps what tuning leaves behind within bounds."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from tuner.core import server_records
from tuner.core.miss import recordings_in
from tuner.db import Store
from tuner.db.queue import State
from tuner.settings import Settings

_KEPT_DEAD_JOBS = 10_000
# How long a recording waits for its miss: which may reopen a job, or may have to make one.
_CLOSED_JOB_SECONDS, _NO_JOB_SECONDS = 30.0, 3600.0


def prune(store: Store, settings: Settings) -> None:
    trim_cache(store.home.folder("cache"), settings.cache_mib * 2**20)
    server_records.prune(store.home)
    store.results.prune_trials(settings.kept_trials)
    store.queue.prune(_KEPT_DEAD_JOBS)
    store.publisher.publish(verify=True)


def trim_cache(cache: Path, max_bytes: int) -> None:
    """Delete the oldest binaries. Triton compiles one again if it is needed after all."""
    entries = []
    for folder in cache.glob("*"):
        with suppress(OSError):
            size = sum(file.stat().st_size for file in folder.iterdir())
            entries.append((folder.stat().st_mtime, size, folder))
    excess = sum(size for _, size, _ in entries) - max_bytes
    for _, size, folder in sorted(entries):
        if excess <= 0:
            return
        shutil.rmtree(folder, ignore_errors=True)
        excess -= size


def delete_unused_recordings(store: Store) -> None:
    """Those that no open job is going to use. A recorded call may hold users' tokens."""
    keys = recordings_in(store.home)
    jobs = store.queue.find(filter(None, keys.values())) if keys else {}
    for folder, key in keys.items():
        state = jobs[key].state if key in jobs else None
        if state is not None and state.is_open:
            continue
        kept = {None: _NO_JOB_SECONDS, State.DONE: 0}.get(state, _CLOSED_JOB_SECONDS)
        with suppress(OSError):
            if folder.stat().st_mtime < time.time() - kept:
                shutil.rmtree(folder, ignore_errors=True)
