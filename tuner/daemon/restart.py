"""What a server would gain by a restart: the winners that it does not run on."""

from statistics import geometric_mean
from typing import Any

from tuner.core.server_records import Server
from tuner.core.space import INCUMBENT, Config
from tuner.core.trial import Winner
from tuner.db import Store
from tuner.db.queue import State

_GIVEN_UP = (State.FAILED, State.UNSERVABLE)


def outlook(server: Server, store: Store | None) -> dict[str, Any]:
    """Each shape is one of current, improved, waiting and untunable."""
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
    return not used <= {winner.config, *[INCUMBENT] * kept_its_place}


def _gain(timings: list[dict[Config, float]], used: set[Config], best: Winner) -> float | None:
    """Over the slowest of the ranks' configs, since the other ranks wait for that one."""
    if INCUMBENT in used:
        return best.default_us and best.default_us / best.time_us
    winner = best.config
    for times in timings:
        if winner in times and (theirs := [times[c] for c in used - {winner} if c in times]):
            return max(theirs) / times[winner]
    return None
