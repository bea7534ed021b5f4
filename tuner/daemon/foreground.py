"""Tunes given keys now, in this process. A daemon on the same home may take some of them."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tuner.core.key import Key
from tuner.core.settings import Settings
from tuner.core.snapshot import key_id
from tuner.core.target import Device
from tuner.daemon.crew import Crew
from tuner.daemon.tuning import trials_for
from tuner.db import Store
from tuner.db.queue import Job

_TICK_SECONDS, _RENEW_SECONDS = 0.1, 2.0
_SEARCH_SHARE = 0.9  # of a job's time; the race and the audit take the rest


class Progress(NamedTuple):
    done: float  # in jobs, with the finished parts of those that are running
    running: list[str]


def tune(
    store: Store,
    settings: Settings,
    devices: Sequence[Device],
    keys: Sequence[Key],
    show: Callable[[Progress], None],
    *,
    anew: bool = False,
    seconds: float = float("inf"),
) -> Mapping[Key, Job]:
    """Start `keys` in order, and return their jobs once all have ended or `seconds` have passed."""
    tuned = {} if anew else store.results.winners_of(keys)
    needed = [key for key in keys if key not in tuned]
    store.queue.request(needed, anew=True)
    deadline, renew_at = time.monotonic() + seconds, 0.0
    try:
        with Crew(store, settings, devices, only=[key_id(key) for key in needed]) as crew:
            while time.monotonic() < deadline:
                if time.monotonic() > renew_at:
                    crew.renew()
                    renew_at = time.monotonic() + _RENEW_SECONDS
                crew.dispatch()
                left = sum(job.state.is_open for job in store.queue.find(needed).values())
                show(_progress(crew, len(keys) - left))
                if not left:
                    break
                time.sleep(_TICK_SECONDS)
            crew.shared.delivery.precompile(store.results.winners_of(needed).values())
    finally:
        store.publisher.publish()
    return store.queue.find(needed)


def _progress(crew: Crew, ended: int) -> Progress:
    done, running = float(ended), []
    for supervisor in crew.supervisors:
        most = trials_for(supervisor.device.target, crew.shared.settings)
        for job in supervisor.describe()["jobs"]:
            done += _SEARCH_SHARE * min(job["trials"] / most, 1)
            running.append(job["job"])
    return Progress(done, running)
