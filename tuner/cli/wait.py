"""`tuner wait`."""

import time

import click

from tuner.cli.arguments import read_seconds
from tuner.cli.output import say
from tuner.core.errors import TunerError
from tuner.core.home import Home
from tuner.daemon import backlog, presence
from tuner.db import Store
from tuner.db.queue import State

_POLL_SECONDS = 0.1
_LISTED = 10


@click.command()
@click.option("--timeout", metavar="S", help="Give up after this many seconds.")
def wait(timeout: str | None) -> None:
    """Wait until every reported miss has been dealt with."""
    began, deadline = time.time(), time.monotonic() + read_seconds("--timeout", timeout)
    home, store = Home.from_environment(), None
    while True:
        store = store or Store.existing(home)
        if (left := backlog.outstanding(home, store)) is None:
            break
        if not presence.is_running(home):
            raise TunerError(f"{left}, and no daemon is running; `tuner daemon start` starts one")
        if time.monotonic() > deadline:
            raise TunerError(f"timed out: {left}; `tuner daemon status` says more")
        time.sleep(_POLL_SECONDS)
    if store is None:
        return
    ours = {device["target"] for device in presence.last_report(home).get("devices", [])}
    failed = [
        job for job in store.queue.in_state(State.FAILED) if not ours or job.key.target in ours
    ]
    earlier = [job for job in failed if job.changed_at < began]
    for job in [*store.queue.in_state(State.UNSERVABLE, limit=_LISTED), *earlier[:_LISTED]]:
        say(f"not tuned: {job.key}: {job.reason}", aside=True)
    if count := len(failed) - len(earlier):
        raise TunerError(f"{count} failed; the last is {failed[0].key}: {failed[0].reason}")
