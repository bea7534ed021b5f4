"""`tuner list`, `tuner show` and `tuner revoke`."""

from typing import Any

import click

from tuner.cli.arguments import read_shape, read_target, shape_arguments, target_option
from tuner.cli.output import MAJORITY_NOTE, gain, json_option, print_json, print_table, say
from tuner.core import registry
from tuner.core.errors import BadInput, TunerError
from tuner.core.fields import shape_text
from tuner.core.home import Home
from tuner.core.key import Key, source_digest, triton_build
from tuner.core.target import Target
from tuner.core.trial import Phase, Trial, Winner
from tuner.daemon.status import judged_by, wrong_configs
from tuner.db import Store


@click.command("list")
@click.argument("kernel", required=False)
@click.option("--target", metavar="T", help="Only this target's.")
@json_option
def list_winners(kernel: str | None, target: str | None, as_json: bool) -> None:
    """List the stored winners."""
    kernel = kernel and registry.find(kernel).name
    target = target and str(Target.parse(target))
    store = Store.existing(Home.from_environment())
    print_winners(store.results.winners(kernel=kernel, target=target) if store else [], as_json)


@click.command()
@shape_arguments()
@target_option
@json_option
def show(kernel: str, fields: tuple[str, ...], target: str | None, as_json: bool) -> None:
    """Say why a shape's winner won: its trials, their errors, and its rivals."""
    key, store = _find(kernel, fields, target)
    winner, trials = store.results.winner(key), store.results.trials(key)
    job, bans = store.queue.find([key]).get(key), store.results.bans(key)
    if not (winner or job):
        raise TunerError(f"nothing is stored for {key} on {key.target}")
    wrong = next(iter(wrong_configs(store, key)), {})
    if as_json:
        print_json(
            {
                **_place(key),
                "winner": winner and {**_row(winner), "error": winner.error},
                "reason": winner.reason if winner else job and job.reason,
                "state": job and job.state,
                "trials": [vars(trial) for trial in trials],
                "banned": [{"config": config, "reason": why} for config, why in bans.items()],
                "wrong": wrong.get("configs", []),
                "judged_by": judged_by(key),
            }
        )
        return
    say(f"{key} on {key.target}")
    if winner:
        over_default = gain(winner.time_us, winner.default_us)
        say(f"winner: {shape_text(winner.config)}")
        say(
            f"  {winner.time_us:.1f} us" + (f", {over_default} the default" if over_default else "")
        )
        say(f"  {winner.reason}; its largest relative error was {winner.error:.2g}")
    elif job:
        say(f"no winner: the job is {job.state}" + (f" ({job.reason})" if job.reason else ""))
    _print_trials(trials)
    for config, why in bans.items():
        say(f"banned: {shape_text(config)}: {why}")
    if wrong.get("judged_by") == "majority":
        say(MAJORITY_NOTE)


@click.command()
@shape_arguments()
@target_option
@click.option("--undo", is_flag=True, help="Let the shape's revoked configs compete again.")
@click.option("--all", "every", is_flag=True, help="With --undo: also those that failed a trial.")
def revoke(
    kernel: str, fields: tuple[str, ...], target: str | None, undo: bool, every: bool
) -> None:
    """Withdraw and ban a shape's winner, and queue the shape again."""
    if every and not undo:
        raise BadInput("--all goes with --undo")
    key, store = _find(kernel, fields, target)
    if undo:
        _lift_bans(key, store, every)
        return
    if (winner := store.results.winner(key)) is None:
        raise TunerError(f"{key} has no winner on {key.target}")
    store.results.revoke(winner)
    store.publisher.publish()
    say(f"revoked {shape_text(winner.config)} for {key}; the shape is queued again")


def _lift_bans(key: Key, store: Store, every: bool) -> None:
    if not (lifted := store.results.lift_bans(key, only_revoked=not every)):
        others = "; --all lifts the bans from failed trials" if store.results.bans(key) else ""
        raise TunerError(f"nothing is revoked for {key} on {key.target}{others}")
    store.publisher.publish()
    for config in lifted:
        say(f"lifted the ban on {shape_text(config)}")
    say(f"{key} is queued again")


def _row(winner: Winner) -> dict[str, Any]:
    return {
        **_place(winner.key),
        "config": winner.config,
        "source": "tuned" if _is_current(winner.key) else "nearest",
        "time_us": winner.time_us,
        "default_us": winner.default_us,
    }


def print_winners(winners: list[Winner], as_json: bool) -> None:
    if as_json:
        print_json([_row(winner) for winner in winners])
    elif not winners:
        say("no winners yet")
    else:
        headers = ("target", "shape", "default us", "us", "gain", "config")
        print_table(headers, map(_cells, winners))


def _cells(winner: Winner) -> tuple[Any, ...]:
    shape = f"{winner.key}{'' if _is_current(winner.key) else ' (outdated)'}"
    times = winner.default_us, winner.time_us, gain(winner.time_us, winner.default_us)
    return winner.key.target, shape, *times, winner.config


def _print_trials(trials: list[Trial]) -> None:
    """The audit first, then the finalists, then the search; each with its fastest on top."""
    phases = (Phase.AUDIT, Phase.FINAL, Phase.SEARCH)
    ordered = sorted(trials, key=lambda t: (phases.index(t.phase), not t.ok, t.time_us or 0))
    if ordered:
        print_table(
            ("phase", "outcome", "us", "error", "config", "detail"),
            ((t.phase, t.outcome, t.time_us, t.error, t.config, t.detail) for t in ordered),
        )


def _find(kernel: str, fields: tuple[str, ...], target: str | None) -> tuple[Key, Store]:
    home = Home.from_environment()
    key = Key.of(*read_shape(kernel, fields), read_target(target, home))
    if (store := Store.existing(home)) is None:
        raise TunerError(f"nothing is stored for {key} on {key.target}")
    return key, store


def _place(key: Key) -> dict[str, Any]:
    return {"kernel": key.kernel, "target": key.target, "shape": key.bucket}


def _is_current(key: Key) -> bool:
    """Whether it was measured on the kernel and the Triton that are installed."""
    try:
        return (key.source, key.build) == (source_digest(registry.find(key.kernel)), triton_build())
    except TunerError:
        return False
