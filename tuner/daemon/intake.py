"""Moves misses from the spool to the queue. A file goes only after its job is committed."""

import errno
import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from tuner.core import registry
from tuner.core.errors import BadInput, summary
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.miss import Miss, NewerFormat, recordings_in
from tuner.daemon.capabilities import Capabilities
from tuner.daemon.precompile import Precompiler
from tuner.db import Store

log = logging.getLogger(__name__)

_ABANDONED_SECONDS = 60  # no application takes that long over writing one report
_NOT_A_FILE = (errno.ELOOP, errno.ENXIO)  # a link, a socket


def unread(home: Home) -> bool:
    """Whether the spool holds a report that this release could take in."""
    for path in home.spool.glob("[!.]*.json"):
        with suppress(OSError, BadInput):
            Miss.read(path)
            return True
    return False


def spool_problem(home: Home) -> str | None:
    """Why this user cannot take in all of the spool, as when another user has made it."""
    try:
        paths = [path for path in home.spool.iterdir() if path.match("[!.]*.json")]
    except FileNotFoundError:
        return None
    except OSError as error:
        return home.problem or f"{home.spool} cannot be read ({error.strerror})"
    if paths and not os.access(home.spool, os.W_OK | os.X_OK):
        return f"{home.spool} cannot be written"
    closed = (path for path in paths if not os.access(path, os.R_OK) and path.exists())
    return next((f"{path} cannot be read" for path in closed), None)


class Intake:
    def __init__(self, store: Store, capabilities: Capabilities, precompiler: Precompiler) -> None:
        self._store, self._capabilities, self._precompiler = store, capabilities, precompiler
        self._for_later_releases: set[str] = set()
        self.problem: str | None = None
        self._note_problem()
        self.reports = 0
        capabilities.expect(key.source for key in recordings_in(store.home).values() if key)

    def run(self) -> bool:
        """True if anything came in."""
        if not (misses := self._collect()):
            return False
        uses: dict[Key, int] = {}
        for miss in misses.values():
            uses[miss.key] = max(uses.get(miss.key, 0), miss.uses)
        tuned = self._store.results.winners_of(uses)
        # A recorded kernel that is tuned has no recording left, and needs none to be compiled.
        judged = (key for key in uses if key not in tuned or not registry.is_recorded(key.kernel))
        problems = {key: problem for key in judged if (problem := self._capabilities.problem(key))}
        self._store.queue.report({key: uses[key] for key in uses.keys() - tuned}, problems)
        sizes: dict[Key, list[int]] = {key: [] for key in uses.keys() - tuned}
        for miss in sorted(misses.values(), key=lambda miss: -miss.uses):
            sizes.get(miss.key, []).extend(miss.sizes)
        self._store.queue.note_sizes(sizes)
        for path, miss in misses.items():
            with suppress(FileNotFoundError):  # the file is then met again, or is gone already
                if miss.cache and miss.key not in problems:
                    self._precompiler.add(path, miss)
                else:
                    path.unlink()
        self.reports += len(misses)
        return True

    def _note_problem(self) -> None:
        if (problem := spool_problem(self._store.home)) and problem != self.problem:
            log.error("misses are not taken in: %s", problem)
        self.problem = problem

    def _collect(self) -> dict[Path, Miss]:
        self._note_problem()
        misses = {}
        for path in self._store.home.spool.glob("*"):
            if path.name in self._for_later_releases:
                continue
            try:
                if path.name.startswith(".") or path.suffix != ".json":
                    if path.lstat().st_mtime < time.time() - _ABANDONED_SECONDS:
                        raise BadInput("not a miss report")
                else:
                    misses[path] = Miss.read(path)
            except FileNotFoundError:
                continue
            except NewerFormat as error:
                log.warning("left %r in the spool: %s", path.name, error)
                self._for_later_releases.add(path.name)
            except (BadInput, OSError) as error:
                if isinstance(error, OSError) and error.errno not in _NOT_A_FILE:
                    continue  # the report may be sound, and is met again
                log.warning("removed %r from the spool: %s", path.name, summary(error))
                _remove(path)
        return misses


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
