"""What a home's daemon has done and has left to do, as seen from another process."""

from statistics import geometric_mean
from typing import Any

from tuner.client.hold import is_held
from tuner.core import incidents, registry
from tuner.core.errors import TunerError
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.server_records import Server, servers_in
from tuner.core.space import INCUMBENT, Config
from tuner.core.trial import Winner
from tuner.daemon import control
from tuner.daemon.intake import spool_problem, unread
from tuner.daemon.precompile import pending_count
from tuner.db import Store
from tuner.db.queue import ClaimFilter, Job, State
from tuner.exchange.keys import Standing, Versions

_GIVEN_UP = (State.FAILED, State.UNSERVABLE)
_LISTED = 10


def outstanding(home: Home, store: Store | None) -> str | None:
    """None once all is done. It looks in the order in which a miss travels, so none slips by."""
    if unread(home):
        return "misses are in the spool"
    if store is None:
        return None
    if "abilities" in (facts := control.last_report(home)):
        jobs = store.queue.open_count(ClaimFilter(*facts["abilities"]))
    else:
        jobs = sum(count for state, count in store.queue.counts().items() if state.is_open)
    if jobs:
        return f"{jobs} {'shape is' if jobs == 1 else 'shapes are'} still to be tuned"
    if pending_count(home):
        return "winners are still to be compiled for applications"
    return None if store.publisher.is_current() else "winners are still to be published"


def problems(home: Home) -> list[str]:
    """What keeps misses from being taken in, or winners from being served, at this moment."""
    found = [spool_problem(home), *control.last_report(home).get("errors", [])]
    return list(filter(None, dict.fromkeys(found)))


def daemon_status(home: Home) -> dict[str, Any]:
    """What is known without the database."""
    facts = control.last_report(home)
    return {
        "running": control.is_running(home),
        "pid": facts.get("pid"),
        "paused": home.paused.exists(),
        "held": is_held(home),
        "home": str(home.root),
        "triton": facts.get("triton"),
        "devices": facts.get("devices", []),
        "spooled": sum(1 for _ in home.spool.glob("[!.]*.json")),
        "problems": problems(home),
        "incidents": incidents.recent(home),
    }


def queue_status(home: Home, store: Store | None) -> dict[str, Any]:
    counts = store.queue.counts() if store else dict.fromkeys(State, 0)
    return {
        "database": store.database.name if store else None,
        "queue": {state.value: count for state, count in counts.items()},
        "failures": _rows(store.queue.troubled(_LISTED) if store else []),
        "unservable": _rows(store.queue.in_state(State.UNSERVABLE, limit=_LISTED) if store else []),
        "broken_searches": _broken_searches(store) if store else [],
        "wrong": wrong_configs(store) if store else [],
        "servers": [_restart_gain(server, store) for server in servers_in(home)],
    }


def wrong_configs(store: Store, key: Key | None = None) -> list[dict[str, Any]]:
    """Every key, or just `key`, that has configs which missed the reference or the majority."""
    return [
        {
            "job": str(its_key),
            "target": its_key.target,
            "judged_by": judged_by(its_key),
            "configs": [{"config": config, "detail": detail} for config, detail in wrong.items()],
        }
        for its_key, wrong in store.results.wrong_configs(key).items()
    ]


def judged_by(key: Key) -> str | None:
    """What its configs are checked against. None if the kernel is not known on this node."""
    try:
        return "reference" if registry.of(key).has_reference else "majority"
    except TunerError:
        return None


def _broken_searches(store: Store) -> list[dict[str, Any]]:
    """Mending a kernel changes its keys, so the winners from before stay, superseded."""
    versions = Versions(store.results)
    return [
        {"job": str(winner.key), "target": winner.key.target, "reason": winner.reason}
        for winner in store.results.broken_searches()
        if versions.standing(winner.key) is not Standing.SUPERSEDED
    ][:_LISTED]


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


def _restart_gain(server: Server, store: Store | None) -> dict[str, Any]:
    """The winners that a server does not run on. A shape is current, improved, waiting or
    untunable."""
    keys = server.configs.keys()
    winners = store.results.winners_of(keys) if store else {}
    jobs = store.queue.find(keys - winners.keys()) if store else {}
    bans = store.results.bans_of(keys) if store else {}
    untunable = sum(job.state in _GIVEN_UP for job in jobs.values())
    improved = {key for key, winner in winners.items() if _is_new(winner, server.configs[key])}
    timings = store.results.timings_of(improved) if store else {}
    gains = {
        key: gain
        for key in improved
        if (gain := _gain(timings.get(key, []), server.configs[key], winners[key]))
    }
    best = max(sorted(gains), key=gains.__getitem__, default=None)
    return {
        "name": server.name,
        "running": server.running,
        "ranks": server.ranks,
        "verdicts": server.verdicts,
        "shapes": len(keys),
        "current": len(winners) - len(improved),
        "improved": len(improved),
        "waiting": len(keys) - len(winners) - untunable,
        "untunable": untunable,
        "banned": sum(not server.configs[key].isdisjoint(bans[key]) for key in bans),
        "untimed": len(improved) - len(gains),
        "mean_gain": geometric_mean(gains.values()) if gains else None,
        "best_gain": gains[best] if best else None,
        "best_shape": str(best) if best else None,
    }


def _is_new(winner: Winner, used: set[Config]) -> bool:
    kept_its_place = winner.default_us == winner.time_us
    return not used <= {*winner.configs, *[INCUMBENT] * kept_its_place}


def _gain(timings: list[dict[Config, float]], used: set[Config], best: Winner) -> float | None:
    """Over the slowest of the ranks' configs, since the other ranks wait for that one."""
    if INCUMBENT in used:
        return best.default_us and best.default_us / best.time_us
    winner = best.config
    for times in timings:
        if winner in times and (theirs := [times[c] for c in used - {winner} if c in times]):
            return max(theirs) / times[winner]
    return None
