"""Keeps what tuning leaves behind within bounds."""

import shutil
from contextlib import suppress
from pathlib import Path

from tuner.core import server_records
from tuner.core.settings import Settings
from tuner.db import Store

_KEPT_DEAD_JOBS = 10_000


def tidy(store: Store, settings: Settings) -> None:
    trim_cache(store.home.folder("cache"), settings.cache_mib * 2**20)
    server_records.prune(store.home)
    store.results.prune_trials(settings.kept_trials)
    store.queue.prune(_KEPT_DEAD_JOBS)
    store.publisher.publish(verify=True)


def trim_cache(cache: Path, most_bytes: int) -> None:
    """Delete the oldest binaries. Triton compiles one again if it is needed after all."""
    entries = []
    for folder in cache.glob("*"):
        with suppress(OSError):
            size = sum(file.stat().st_size for file in folder.iterdir())
            entries.append((folder.stat().st_mtime, size, folder))
    excess = sum(size for _, size, _ in entries) - most_bytes
    for _, size, folder in sorted(entries):
        if excess <= 0:
            return
        shutil.rmtree(folder, ignore_errors=True)
        excess -= size
