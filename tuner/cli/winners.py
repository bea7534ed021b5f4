"""`tuner list`, `tuner show` and `tuner revoke`."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

import click

from tuner.cli.arguments import read_shape, read_target, shape_arguments, target_option
from tuner.cli.output import (
    MAJORITY_NOTE,
    gain,
    json_option,
    print_json,
    print_json_rows,
    print_table,
    say,
)
from tuner.core import registry
from tuner.core.errors import BadInput, TunerError
from tuner.core.fields import shape_text
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.space import Config, config_at
from tuner.core.target import Target
from tuner.core.trial import Phase, Trial, Winner
from tuner.daemon.jobstore import predecessors
from tuner.daemon.status import judged_by, wrong_configs
from tuner.db import Store
from tuner.exchange.keys import Standing, Versions


@click.command("list")
@click.argument("kernel", required=False)
@click.option("--target", metavar="T", help="Only this target's.")
@json_option
def list_winners(kernel: str | None, target: str | None, as_json: bool) -> None:
    """List the stored winners."""
    kernel = kernel and registry.find(kernel).name
    store = Store.existing(home := Home.from_environment())
    target = target and str(read_target(target, home, store))
    winners = store.results.stream(kernel=kernel, target=target) if store else ()
    print_winners(winners, as_json, Versions(store.results if store else None))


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
                "winner": winner and {**_row(winner, Standing.TUNED), "error": winner.error},
                "reason": winner.reason if winner else job and job.reason,
                "state": job and job.state,
                "trials": [vars(trial) for trial in trials if not _is_sample(trial)],
                "samples": [
                    {"at": at, "times": [{"config": c, "time_us": t} for c, t in times.items()]}
                    for at, times in _samples(trials).items()
                ],
                "banned": [{"config": config, "reason": why} for config, why in bans.items()],
                "wrong": wrong.get("configs", []),
                "judged_by": judged_by(key),
            }
        )
        return
    say(f"{key} on {key.target}")
    if winner:
        rivals = {"the default": winner.default_us, "stock": winner.stock_us}
        gains = (f", {gain(winner.time_us, us)} {name}" for name, us in rivals.items() if us)
        say(f"winner: {shape_text(winner.config)}")
        say(f"  {winner.time_us:.1f} us" + "".join(gains))
        say(f"  {winner.reason}; its largest relative error was {winner.error:.2g}")
        for first, last, config in winner.overrides:
            sizes = f"at {first}" if first == last else f"from {first} to {last}"
            say(f"  {sizes}: {shape_text(config)}")
    elif job:
        say(f"no winner: the job is {job.state}" + (f" ({job.reason})" if job.reason else ""))
    _print_samples(_samples(trials))
    _print_trials([trial for trial in trials if not _is_sample(trial)])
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
    if (winner := store.results.winner(key) or _outdated_winner(key, store)) is None:
        raise TunerError(f"{key} has no winner on {key.target}")
    tunable, shape = read_shape(kernel, fields)
    store.results.revoke(winner, size := tunable.split_field_value(shape))
    store.publisher.publish()
    config = config_at(size, winner.config, winner.overrides)
    say(f"revoked {shape_text(config)} for {key}; the shape is queued again")


def _outdated_winner(key: Key, store: Store) -> Winner | None:
    """As applications get it under `key`."""
    tunable, bans = registry.of(key), store.results.bans(key, unchecked=True)

    def is_served(config: Config) -> bool:
        return config not in bans and tunable.allows(config, key.bucket, Target.parse(key.target))

    for winner in predecessors(store.results, key, Versions().successor):
        if is_served(winner.config):
            overrides = tuple(each for each in winner.overrides if is_served(each.config))
            return replace(winner, key=key, overrides=overrides)
    return None


def _lift_bans(key: Key, store: Store, every: bool) -> None:
    if not (lifted := store.results.lift_bans(key, only_revoked=not every)):
        bans = store.results.bans(key, unchecked=True)
        others = "; --all lifts the bans from failed trials" if bans else ""
        raise TunerError(f"nothing is revoked for {key} on {key.target}{others}")
    store.publisher.publish()
    for config in lifted:
        say(f"lifted the ban on {shape_text(config)}")
    say(f"{key} is queued again")


def _row(winner: Winner, standing: Standing) -> dict[str, Any]:
    return {
        **_place(winner.key),
        "config": winner.config,
        "source": "tuned" if standing is Standing.TUNED else "nearest",
        "superseded": standing is Standing.SUPERSEDED,
        "time_us": winner.time_us,
        "default_us": winner.default_us,
        "stock_us": winner.stock_us,
        "overrides": [each._asdict() for each in winner.overrides],
    }


def print_winners(
    winners: Iterable[Winner], as_json: bool, versions: Versions | None = None
) -> None:
    standing = (versions or Versions()).standing
    pairs = ((winner, standing(winner.key)) for winner in winners)
    if as_json:
        print_json_rows(_row(*pair) for pair in pairs)
    elif (first := next(pairs, None)) is None:
        say("no winners yet")
    else:
        headers = ("target", "shape", "default us", "us", "gain", "over stock", "config")
        print_table(headers, (_cells(*pair) for pair in chain([first], pairs)))


def _cells(winner: Winner, standing: Standing) -> tuple[Any, ...]:
    shape = str(winner.key) if standing is Standing.TUNED else f"{winner.key} ({standing})"
    times = winner.default_us, winner.time_us, gain(winner.time_us, winner.default_us)
    others = f" (and {len(winner.configs) - 1} more in the bucket)" if winner.overrides else ""
    over_stock = gain(winner.time_us, winner.stock_us)
    return winner.key.target, shape, *times, over_stock, shape_text(winner.config) + others


def _is_sample(trial: Trial) -> bool:
    return trial.phase is Phase.SAMPLE and trial.ok


def _samples(trials: list[Trial]) -> dict[str, dict[Config, float | None]]:
    """The finalists' times across the bucket, by where they were taken."""
    samples: dict[str, dict[Config, float | None]] = {}
    for trial in filter(_is_sample, trials):
        samples.setdefault(trial.detail, {})[trial.config] = trial.time_us
    return samples


def _print_samples(samples: dict[str, dict[Config, float | None]]) -> None:
    if configs := list(dict.fromkeys(config for times in samples.values() for config in times)):
        for number, config in enumerate(configs, 1):
            say(f"finalist {number}: {shape_text(config)}")
        headers = ("at", *(f"{number} us" for number in range(1, len(configs) + 1)))
        print_table(headers, ((at, *map(times.get, configs)) for at, times in samples.items()))


def _print_trials(trials: list[Trial]) -> None:
    """The audit first, then the finalists, then the search; each with its fastest on top."""
    phases = (Phase.AUDIT, Phase.SAMPLE, Phase.FINAL, Phase.SEARCH)
    ordered = sorted(trials, key=lambda t: (phases.index(t.phase), not t.ok, t.time_us or 0))
    if ordered:
        print_table(
            ("phase", "outcome", "us", "error", "config", "detail"),
            ((t.phase, t.outcome, t.time_us, t.error, t.config, t.detail) for t in ordered),
        )


def _find(kernel: str, fields: tuple[str, ...], target: str | None) -> tuple[Key, Store]:
    home, shape = Home.from_environment(), read_shape(kernel, fields)
    store = Store.existing(home)
    key = Key.of(*shape, read_target(target, home, store))
    if store is None:
        raise TunerError(f"nothing is stored for {key} on {key.target}")
    return key, store


def _place(key: Key) -> dict[str, Any]:
    return {"kernel": key.kernel, "target": key.target, "shape": key.bucket}
