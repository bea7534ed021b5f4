"""`tuner daemon ...` and `tuner wait`. Only those that read the database import it."""

import time
from typing import TYPE_CHECKING, Any

import click

from tuner.cli.output import MAJORITY_NOTE, json_option, print_json, say
from tuner.core import incidents
from tuner.core.durations import read_seconds
from tuner.core.errors import TunerError
from tuner.core.fields import shape_text
from tuner.core.home import Home
from tuner.daemon import control

if TYPE_CHECKING:
    from tuner.db import Store

_POLL_SECONDS = 0.1
_LISTED = 10
_PROBLEM_SECONDS = 5.0  # for one that the daemon gets over by itself


@click.group()
def daemon() -> None:
    """Start, stop, pause or ask the background service."""


@daemon.command()
@click.option("--foreground", is_flag=True, help="Stay attached, and log to stderr too.")
def start(foreground: bool) -> None:
    """Start the daemon. Returns once it is ready."""
    home = Home.from_environment()
    if foreground:
        from tuner.daemon import service

        service.run(home, lambda: _announce(home, "started"), echo=True)
    elif control.start(home):
        _announce(home, "started")
    else:
        _repair_beside_daemon(home)
        _announce(home, "already running")


@daemon.command()
def stop() -> None:
    """Stop the daemon. Unfinished jobs are taken up again at the next start."""
    say("daemon stopped" if control.stop(Home.from_environment()) else "daemon not running")


@daemon.command()
def pause() -> None:
    """Keep the daemon off the GPUs until `resume`. Misses are still queued."""
    home = Home.from_environment()
    home.create()
    home.paused.touch()
    say("tuning paused")


@daemon.command()
def resume() -> None:
    """Go on tuning after `pause`."""
    Home.from_environment().paused.unlink(missing_ok=True)
    say("tuning resumed")


@daemon.command()
@json_option
def status(as_json: bool) -> None:
    """Show the devices, the queue, what went wrong, and what a server's restart would gain."""
    from tuner.daemon.status import daemon_status, queue_status
    from tuner.db import Store
    from tuner.db.engine import DatabaseError

    home = Home.from_environment()
    try:
        queue = queue_status(home, Store.existing(home))
    except DatabaseError:
        (print_json if as_json else _print_daemon)(daemon_status(home))
        raise
    facts = daemon_status(home) | queue
    if as_json:
        print_json(facts)
        return
    _print_daemon(facts)
    counts = {"in the spool": facts["spooled"], **facts["queue"]}
    say("queue: " + ", ".join(f"{count} {name}" for name, count in counts.items()))
    for name, heading in (("failures", "recent trouble:"), ("unservable", "cannot be tuned here:")):
        if facts[name]:
            say(heading)
        for job in facts[name]:
            say(f"  {job['job']} ({job['state']}): {job['reason']}")
    if facts["broken_searches"]:
        say("tuned only in part, until `tuner tune` searches them again:")
    for job in facts["broken_searches"]:
        say(f"  {job['job']}: {job['reason']}")
    _print_wrong(facts["wrong"])
    for server in facts["servers"]:
        _print_server(server)


@click.command()
@click.option("--timeout", metavar="S", help="Give up after this many seconds.")
def wait(timeout: str | None) -> None:
    """Wait until every reported miss has been dealt with."""
    from tuner.db.queue import State

    began, deadline = time.time(), time.monotonic() + read_seconds("--timeout", timeout)
    home = Home.from_environment()
    store = _await_outstanding(home, deadline)
    if losses := incidents.take_losses(home):
        raise TunerError(f"reported misses may not have been tuned: {'; '.join(losses)}")
    if store is None:
        return
    ours = {device["target"] for device in control.last_report(home).get("devices", [])}
    failed = [
        job for job in store.queue.in_state(State.FAILED) if not ours or job.key.target in ours
    ]
    earlier = [job for job in failed if job.changed_at < began]
    for job in [*store.queue.in_state(State.UNSERVABLE, limit=_LISTED), *earlier[:_LISTED]]:
        say(f"not tuned: {job.key}: {job.reason}", aside=True)
    if count := len(failed) - len(earlier):
        raise TunerError(f"{count} failed; the last is {failed[0].key}: {failed[0].reason}")


def _await_outstanding(home: Home, deadline: float) -> "Store | None":
    from tuner.daemon.status import outstanding, problems
    from tuner.db import Store
    from tuner.db.engine import Damaged

    store, untroubled_at = None, time.monotonic()
    while True:
        store, found = store or Store.existing(home), problems(home)
        try:
            left = outstanding(home, store)
        except Damaged:
            assert store is not None
            store.repair()
            left = outstanding(home, store)
        if (left := next(iter(found), left)) is None:
            return store
        if not control.is_running(home):
            raise TunerError(f"{left}, and no daemon is running; `tuner daemon start` starts one")
        if not found:
            untroubled_at = time.monotonic()
        elif time.monotonic() > untroubled_at + _PROBLEM_SECONDS:
            raise TunerError(f"{left}; `tuner doctor` says more")
        if time.monotonic() > deadline:
            raise TunerError(f"timed out: {left}; `tuner daemon status` says more")
        time.sleep(_POLL_SECONDS)


def _repair_beside_daemon(home: Home) -> None:
    """A running daemon may not have met the damage yet. It follows a file that is replaced."""
    from tuner.db import Store
    from tuner.db.engine import Database, database_url

    if not Database(database_url(home)).is_shared:
        with Store(home, verify=True) as store:
            store.publisher.publish(verify=True)


def _print_daemon(facts: dict[str, Any]) -> None:
    state = (
        f"running (pid {facts['pid']}, {facts['triton']})" if facts["running"] else "not running"
    )
    state += ", paused" * facts["paused"] + ", held off the GPUs by a server" * facts["held"]
    say(f"daemon {state}; home {facts['home']}")
    for device in facts["devices"]:
        _print_device(device)
    for problem in facts["problems"]:
        say(f"problem: {problem}")
    for incident in facts["incidents"]:
        say(f"repaired on {incident}")


def _print_wrong(keys: list[dict[str, Any]]) -> None:
    if keys:
        say("configs that were wrong or disagreed, and are banned:")
    for key in keys:
        first, *others = key["configs"]
        more = f" and {len(others)} more" if others else ""
        mark = " (no reference)" if key["judged_by"] == "majority" else ""
        say(f"  {key['job']}{mark}: {shape_text(first['config'])}{more}: {first['detail']}")
    if any(key["judged_by"] == "majority" for key in keys):
        say(f"  {MAJORITY_NOTE}")


def _print_server(server: dict[str, Any]) -> None:
    kinds = {
        "current": "on their winner",
        "improved": "with a new winner",
        "waiting": "waiting",
        "untunable": "that cannot be tuned",
    }
    counts = "".join(f", {server[kind]} {words}" for kind, words in kinds.items() if server[kind])
    state = "running" if server["running"] else "stopped"
    ranks, shapes = _counted(server["ranks"], "rank"), _counted(server["shapes"], "shape")
    say(f"server {server['name']} ({state}, {ranks}): {shapes}{counts}")
    for verdict in server["verdicts"]:
        say(f"  {verdict}")
    if timed := server["improved"] - server["untimed"]:
        say(
            f"  a restart would make {_counted(timed, 'shape')} {server['mean_gain']:.2f}x as fast"
            f" (geometric mean); best {server['best_gain']:.2f}x, on {server['best_shape']}"
        )
    if server["untimed"]:
        untimed = _counted(server["untimed"], "shape")
        say(f"  the gain on {untimed} is unknown: its config was never timed beside the winner")
    if server["banned"]:
        say(
            f"  on {_counted(server['banned'], 'shape')} its config is now banned; see `tuner show`"
        )
    elif not server["improved"]:
        say(f"  a restart would gain nothing{' yet' if server['waiting'] else ''}")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _print_device(device: dict[str, Any]) -> None:
    reason = f" ({device['reason']})" if device["reason"] else ""
    say(
        f"device {device['index']}, {device['target']}, {device['name']}: {device['state']}{reason}"
    )
    for job in device["jobs"]:
        say(f"  {job['job']}: {job['trials']} trials so far")


def _announce(home: Home, what: str) -> None:
    facts = control.last_report(home)
    targets = [device["target"] for device in facts.get("devices", [])]
    say(f"daemon {what} (pid {facts.get('pid')}) on {', '.join(targets)}; log: {home.log}")
    if targets == ["cpu"]:
        say("no GPU was found, so small shapes are tuned on Triton's interpreter")
    for text in (*incidents.take_losses(home), *facts.get("errors", [])):
        say(text, aside=True)
