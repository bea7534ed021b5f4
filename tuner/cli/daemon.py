"""`tuner daemon ...`."""

from typing import Any

import click

from tuner.cli.output import json_option, print_json, say
from tuner.core.home import Home
from tuner.daemon import control, presence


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
    else:
        _announce(home, "started" if control.start(home) else "already running")


@daemon.command()
def stop() -> None:
    """Stop the daemon. Unfinished jobs are taken up again at the next start."""
    say("daemon stopped" if control.stop(Home.from_environment()) else "daemon not running")


@daemon.command()
def pause() -> None:
    """Keep the daemon off the GPUs until `resume`. Misses are still queued."""
    home = Home.from_environment()
    home.root.mkdir(parents=True, exist_ok=True)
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
    from tuner.daemon import backlog
    from tuner.db import Store
    from tuner.db.engine import DatabaseError

    home = Home.from_environment()
    facts = backlog.daemon_status(home)
    try:
        facts |= backlog.queue_status(home, Store.existing(home))
    except DatabaseError:
        (print_json if as_json else _print_daemon)(facts)
        raise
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
    for server in facts["servers"]:
        _print_server(server)


def _print_daemon(facts: dict[str, Any]) -> None:
    state = (
        f"running (pid {facts['pid']}, {facts['triton']})" if facts["running"] else "not running"
    )
    state += ", paused" * facts["paused"] + ", held off the GPUs by a server" * facts["held"]
    say(f"daemon {state}; home {facts['home']}")
    for device in facts["devices"]:
        _print_device(device)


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
    facts = presence.last_report(home)
    targets = [device["target"] for device in facts.get("devices", [])]
    say(f"daemon {what} (pid {facts.get('pid')}) on {', '.join(targets)}; log: {home.log}")
    if targets == ["cpu"]:
        say("no GPU was found, so small shapes are tuned on Triton's interpreter")
