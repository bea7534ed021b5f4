"""What has been reported and not yet dealt with, as seen from outside the daemon."""

from typing import Any

from tuner.client.hold import is_held
from tuner.core.home import Home
from tuner.core.server_records import servers_in
from tuner.daemon import presence, restart
from tuner.daemon.delivery import undelivered
from tuner.daemon.intake import unread
from tuner.db import Store
from tuner.db.queue import Abilities, Job, State

_LISTED = 10


def outstanding(home: Home, store: Store | None) -> str | None:
    """None once all is done. It looks in the order in which a miss travels, so none slips by."""
    if unread(home):
        return "misses are in the spool"
    if store is None:
        return None
    if "abilities" in (facts := presence.last_report(home)):
        jobs = store.queue.open_count(Abilities(*facts["abilities"]))
    else:
        jobs = sum(count for state, count in store.queue.counts().items() if state.is_open)
    if jobs:
        return f"{jobs} {'shape is' if jobs == 1 else 'shapes are'} still to be tuned"
    if undelivered(home):
        return "winners are still to be compiled for applications"
    return None if store.publisher.is_current() else "winners are still to be published"


def daemon_status(home: Home) -> dict[str, Any]:
    """What is known without the database."""
    facts = presence.last_report(home)
    return {
        "running": presence.is_running(home),
        "pid": facts.get("pid"),
        "paused": home.paused.exists(),
        "held": is_held(home),
        "home": str(home.root),
        "triton": facts.get("triton"),
        "devices": facts.get("devices", []),
        "spooled": sum(1 for _ in home.spool.glob("[!.]*.json")),
    }


def queue_status(home: Home, store: Store | None) -> dict[str, Any]:
    counts = store.queue.counts() if store else dict.fromkeys(State, 0)
    return {
        "database": store.database.name if store else None,
        "queue": {state.value: count for state, count in counts.items()},
        "failures": _rows(store.queue.troubled(_LISTED) if store else []),
        "unservable": _rows(store.queue.in_state(State.UNSERVABLE, limit=_LISTED) if store else []),
        "servers": [restart.outlook(server, store) for server in servers_in(home)],
    }


def _rows(jobs: list[Job]) -> list[dict[str, Any]]:
    return [
        {
            "job": str(job.key),
            "target": job.key.target,
            "state": job.state.value,
            "attempts": job.attempts,
            "reason": job.reason,
        }
        for job in jobs
    ]
