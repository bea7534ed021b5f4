"""`tuner tune`."""

import signal
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import geometric_mean
from typing import Any

import click

from tuner.cli.arguments import (
    model_options,
    named_target,
    read_plan,
    read_seconds,
    read_shapes,
    refuse_model_options,
    shape_arguments,
)
from tuner.cli.output import gain, json_option, print_table, printable, say
from tuner.cli.winners import print_winners
from tuner.core.errors import BadInput, TunerError
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.target import CPU, Device, Target
from tuner.core.trial import Winner
from tuner.daemon import control, foreground, outdated
from tuner.daemon.capabilities import Capabilities, chosen_devices
from tuner.db import Store
from tuner.db.queue import RECHECKS, Job, State
from tuner.devices import detect
from tuner.integrations.vllm import tunables
from tuner.kernels.quant.scheme import SCHEMES, Fp8Scheme
from tuner.models import Launch, ModelPlan
from tuner.settings import Settings


def tuning_options(command: Any) -> Any:
    """What `tuner tune` and `tuner fleet tune` both take."""
    options = (
        shape_arguments(required=False),
        model_options,
        click.option("--force", is_flag=True, help="Tune again what has a winner already."),
        click.option("--budget", metavar="TIME", help="Stop after this long, such as 5m."),
        json_option,
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@tuning_options
@click.option("--queued", is_flag=True, help="Tune what is waiting in the queue or the spool.")
@click.option(
    "--outdated",
    "after_upgrade",
    is_flag=True,
    help="Check the winners of an earlier Triton or kernel again, then search for the most used.",
)
@click.option("--no-search", is_flag=True, help="With --outdated: only check them again.")
@click.option(
    "--unserved", is_flag=True, help="With --model, also the shapes that vLLM keeps to itself."
)
@click.option("--target", metavar="T", help="Only on GPUs of this target. By default, on all.")
def tune(
    kernel: str | None,
    fields: tuple[str, ...],
    model: str | None,
    queued: bool,
    after_upgrade: bool,
    no_search: bool,
    unserved: bool,
    target: str | None,
    force: bool,
    budget: str | None,
    as_json: bool,
    **model_options: Any,
) -> None:
    """Tune a shape or a whole model now, in the foreground. No daemon is needed.

    A run that is interrupted, or uses up its budget, goes on when it is started again.
    """
    if (kernel is not None) + (model is not None) + queued + after_upgrade != 1:
        raise BadInput("give one of KERNEL FIELD=VALUE..., --model, --queued and --outdated")
    if no_search and not after_upgrade:
        raise BadInput("--no-search goes with --outdated")
    if force and after_upgrade:
        raise BadInput("--force does not go with --outdated")
    if unserved and model is None:
        raise BadInput("--unserved goes with --model")
    home, seconds = Home.from_environment(), read_seconds("--budget", budget)
    settings = Settings.load(home)
    devices = _devices(settings, target)
    if after_upgrade:
        refuse_model_options(model_options)
        _tune_outdated(home, settings, devices, seconds, not no_search, as_json)
        return
    targets = list(dict.fromkeys(device.target for device in devices))
    sizes: dict[Key, list[int]] = {}
    if model is not None:
        launches = _launches(read_plan(model, **model_options), targets, unserved)
        layers = {Key.of(*each[:2], chip): each.label for each in launches for chip in targets}
    elif queued:
        refuse_model_options(model_options)
        layers = {key: key.kernel for key in _queued(home, settings, targets)}
    else:
        ((tunable, shape),) = read_shapes(kernel, fields, **model_options)
        layers = {Key.of(tunable, shape, chip): tunable.name for chip in targets}
        if (size := tunable.size_of(shape)) is not None:
            sizes = {key: [size] for key in layers}
    capabilities = Capabilities(devices)
    keys = tunable_keys({key: capabilities.problem(key) for key in layers})
    theirs = control.last_report(home).get("backends", settings.backends)
    if theirs != settings.backends:
        say(f"the daemon may take these jobs, and it has backends = {theirs}", aside=True)
    if CPU in targets and keys:
        say("no GPU was found, so this is tuned on Triton's interpreter", aside=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Store(home) as store:
        needed = keys if force else foreground.unfinished(store, keys)
        if kernel is None:
            say(f"{len(needed)} shapes to tune, {len(keys) - len(needed)} tuned before", aside=True)
        interrupted = False
        try:
            with shown_progress(store, len(needed), logged=kernel is None) as show:
                foreground.tune(
                    store,
                    settings,
                    devices,
                    needed,
                    show,
                    seconds=seconds,
                    also_compile=keys,
                    sizes=sizes,
                )
        except KeyboardInterrupt:
            interrupted = True
        jobs, winners = store.queue.find(needed), store.results.winners_of(keys)
    missed = [job for job in jobs.values() if job.state is not State.DONE]
    if kernel is not None and missed and not interrupted:
        raise _not_tuned(missed[0])
    if model is not None and not as_json:
        print_layers(layers, winners)
    elif winners or kernel is None:
        print_winners([winners[key] for key in keys if key in winners], as_json)
    conclude(missed, interrupted, bool(winners))


def _launches(plan: ModelPlan, targets: Sequence[Target], unserved: bool) -> list[Launch]:
    for target in targets:
        for warning in plan.warnings(target):
            say(f"warning: {warning}", aside=True)
    if unserved:
        return plan.launches
    for problem, count in plan.unserved.items():
        say(f"{count} shapes are skipped: {problem}", aside=True)
    if not (served := [launch for launch in plan.launches if not launch.problem]):
        raise TunerError("the server sends tuner none of these shapes; --unserved tunes them too")
    return served


def _devices(settings: Settings, target: str | None) -> list[Device]:
    devices = chosen_devices(detect(), settings)
    if target is not None:
        wanted = named_target(target, lambda: (device.target for device in devices))
        if not (devices := [device for device in devices if device.target == wanted]):
            raise BadInput(f"there is no {wanted} here; `tuner devices` lists what there is")
    return devices


def _queued(home: Home, settings: Settings, targets: Sequence[Target]) -> list[Key]:
    """A miss that no GPU here can serve is named, and is no failure."""
    if not home.root.exists():
        return []
    devices, names = _devices(settings, None), set(map(str, targets))
    with Store(home) as store:
        jobs = [
            job for job in foreground.queued(store, settings, devices) if job.key.target in names
        ]
    problem = Capabilities(devices).problem
    problems = {job.key: why for job in jobs if (why := problem(job.key))}
    _name_problems(problems, "cannot be tuned")
    return [job.key for job in jobs if job.key not in problems]


def _tune_outdated(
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
        count, took = len(keys) - len(without_winner()), _clock(time.monotonic() - began)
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
        _name_problems(found.problems, "cannot be made current")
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


def _name_problems(problems: Mapping[Key, str], verdict: str) -> None:
    """One line for each cause."""
    examples = {problem: key for key, problem in reversed(list(problems.items()))}
    for problem, count in Counter(problems.values()).items():
        more = f" and {count - 1} more" if count > 1 else ""
        say(f"{examples[problem]}{more} {verdict}: {problem}", aside=True)


def tunable_keys(problems: Mapping[Key, str | None]) -> list[Key]:
    """Those without a problem. Names the others, and raises TunerError if there are only those."""
    keys, groups = [], defaultdict(list)
    for key, known in problems.items():
        if problem := known or unsupported(key):
            groups[key.target, problem].append(key)
        else:
            keys.append(key)
    for (target, problem), (first, *others) in groups.items():
        more = f" and {len(others)} more" if others else ""
        line = f"{first}{more} cannot be tuned: {problem}"
        line += f" (on {target})" * any(key.target != target for key in problems)
        if not keys:
            raise TunerError(line)
        say(line, aside=True)
    return keys


def unsupported(key: Key) -> str | None:
    if key.kernel in tunables.TUNABLES and tunables.vllm_folder() is None:
        return "vLLM is not installed here; run tuner from the server's environment"
    fp8 = isinstance(SCHEMES.get(key.bucket.get("quant", "")), Fp8Scheme)
    if fp8 and (target := Target.parse(key.target)).chip.fp8 == "none":
        return f"{target.arch} cannot multiply fp8"
    return None


def _not_tuned(job: Job) -> TunerError:
    return TunerError(f"{job.key} was not tuned: {job.reason or 'the budget ran out'}")


def conclude(missed: Sequence[Job], interrupted: bool, has_winners: bool) -> None:
    """A budget that was spent on winners is a success: the user asked for just that."""
    left = sum(job.state.is_open for job in missed)
    rest = f"{left} shapes are left, and the same command goes on with them (without --force)"
    if interrupted:
        raise TunerError(f"interrupted: {rest}")
    if left and not has_winners:
        raise TunerError(f"the budget ran out before any shape was tuned: {rest}")
    if left:
        say(f"the budget is spent: {rest}", aside=True)
    if failed := [job for job in missed if not job.state.is_open]:
        raise TunerError(f"{len(failed)} failed; {_not_tuned(failed[0])}")


def print_layers(layers: Mapping[Key, str], winners: Mapping[Key, Winner]) -> None:
    groups: dict[tuple[str, str], list[Winner | None]] = defaultdict(list)
    for key, layer in layers.items():
        groups[key.target, layer].append(winners.get(key))
    for key in layers:
        groups[key.target, "all"].append(winners.get(key))
    headers = ("target", "layer", "tuned", "before us", "after us", "gain", "best")
    print_table(headers, ((*name, *_summary(group)) for name, group in groups.items()))
    say("Times are geometric means over a layer's shapes. Before is the default config.")


def _summary(group: Sequence[Winner | None]) -> tuple[Any, ...]:
    tuned = [winner for winner in group if winner]
    count = f"{len(tuned)}/{len(group)}"
    if not (pairs := [(each.time_us, each.default_us) for each in tuned if each.default_us]):
        after = geometric_mean(each.time_us for each in tuned) if tuned else None
        return count, None, after, None, None
    after, before = map(geometric_mean, zip(*pairs, strict=True))
    best = max(pairs, key=lambda pair: pair[1] / pair[0])
    return count, before, after, gain(after, before), gain(*best)


@contextmanager
def shown_progress(
    store: Store, total: int, *, logged: bool
) -> Iterator[Callable[[foreground.Progress], None]]:
    """A bar on a terminal. With `logged`, also a line for each shape, which suits a log file."""
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    console, count = Console(stderr=True), 0
    columns = (
        progress.BarColumn(24),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn(
            "{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)
        ),
    )
    hidden = not console.is_terminal
    with progress.Progress(
        *columns, console=console, expand=True, transient=True, disable=hidden
    ) as bar:
        task = bar.add_task("", total=total)

        def show(now: foreground.Progress) -> None:
            nonlocal count
            left = [f"about {_clock(now.seconds_left)} left"] if now.seconds_left else []
            doing = printable("; ".join(left + now.running[:1]))
            bar.update(task, completed=now.done, description=doing)
            for job in now.ended if logged else ():
                count += 1
                line = "; ".join([f"[{count}/{total}] {job.key}: {_outcome(store, job)}", *left])
                console.out(printable(line), highlight=False)

        yield show


def _outcome(store: Store, job: Job) -> str:
    if job.state.is_open:  # a recheck that has become a search
        return f"needs a search: {job.reason}" if job.reason else "a search follows"
    if job.state is not State.DONE or (winner := store.results.winner(job.key)) is None:
        return f"{job.state}: {job.reason}"
    over_default = gain(winner.time_us, winner.default_us)
    return f"{winner.time_us:.1f} us" + (f", {over_default}" if over_default else "")


def _clock(seconds: float) -> str:
    minutes, rest = divmod(max(round(seconds), 1), 60)
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
