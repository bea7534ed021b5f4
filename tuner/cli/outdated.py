"""`tuner tune --outdated`."""

import signal
import time
from collections.abc import Sequence

from tuner.cli.output import say
from tuner.cli.progress import (
    clock,
    conclude,
    name_problems,
    shown_progress,
)
from tuner.cli.winners import print_winners
from tuner.core.errors import TunerError
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.target import Device
from tuner.daemon import foreground, outdated
from tuner.daemon.capabilities import Capabilities
from tuner.db import Store
from tuner.db.queue import RECHECKS, State
from tuner.settings import Settings


def tune_outdated(
    home: Home,
    settings: Settings,
    devices: Sequence[Device],
    seconds: float,
    searches: bool,
    as_json: bool,
) -> None:
    """Rechecks, then searches for the shapes that failed theirs, then for the most used."""
    if (store := Store.existing(home)) is None:
        say("no winner is outdated", aside=True)
        print_winners([], as_json)
        return
    began, capabilities, interrupted = time.monotonic(), Capabilities(devices), False

    def seconds_left() -> float:
        return began + seconds - time.monotonic()

    def without_winner() -> list[Key]:
        winners = store.results.winners_of(keys)
        return [key for key in keys if key not in winners]

    def tell_how_many_are_current() -> None:
        count, took = len(keys) - len(without_winner()), clock(time.monotonic() - began)
        part = f"all {count}" if count == len(keys) else f"{count} of {len(keys)}"
        say(f"{part} outdated shapes are current again, after {took}", aside=True)

    def search(chosen: list[Key], purpose: str) -> bool:
        if not (searches and chosen and seconds_left() > 0):
            return False
        say(f"searching for {len(chosen)} {purpose}", aside=True)
        searched.extend(chosen)
        with shown_progress(store, len(chosen), logged=True) as show:
            foreground.tune(store, settings, devices, chosen, show, seconds=seconds_left())
        return True

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with store:
        say("looking for outdated winners", aside=True)
        found = outdated.survey(store, capabilities, settings.outdated_searches)
        keys, searched = found.outdated, list[Key]()
        name_problems(found.problems, "cannot be made current")
        others = " other" * bool(found.problems)
        news = f"{len(keys)} outdated shapes to check again" if keys else None
        say(news or f"no{others} winner is outdated", aside=True)
        try:
            if keys:
                with shown_progress(store, len(keys), logged=True) as show:
                    foreground.recheck(
                        store, settings, devices, found, show, seconds_left(),
                        tell_how_many_are_current,
                    )  # fmt: skip
            failed = store.queue.find(without_winner())
            needed = [key for key in keys if key in failed and failed[key].state.is_open]
            if search(needed, "whose winner could not be kept"):
                tell_how_many_are_current()
            if keys and searches:
                found = outdated.survey(store, capabilities, settings.outdated_searches)
            search(found.unsearched, "of the most used shapes, which are served meanwhile")
        except KeyboardInterrupt:
            interrupted = True
        keys = list(dict.fromkeys([*keys, *searched]))
        winners, jobs = store.results.winners_of(keys), store.queue.find(keys)
    if winners or as_json:
        print_winners([winners[key] for key in keys if key in winners], as_json)
    unfinished = {*searched, *(jobs.keys() - winners.keys())}
    missed = [job for job in jobs.values() if job.key in unfinished and job.state is not State.DONE]
    left = [job for job in missed if job.state.is_open and job.priority not in RECHECKS]
    if left and not (searches or interrupted):
        first = f"{left[0].key}: {left[0].reason}"
        raise TunerError(f"{len(left)} shapes need a search, which --no-search forbids; {first}")
    conclude(missed, interrupted, bool(winners))
