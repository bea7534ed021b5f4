"""What commands that tune show: their progress, and how they end."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import geometric_mean
from typing import Any

from tuner.cli.output import gain, print_table, printable, say
from tuner.core.errors import TunerError
from tuner.core.key import Key
from tuner.core.trial import Winner
from tuner.daemon import foreground
from tuner.db import Store
from tuner.db.queue import Job, State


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
            left = [f"about {clock(now.seconds_left)} left"] if now.seconds_left else []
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


def clock(seconds: float) -> str:
    minutes, rest = divmod(max(round(seconds), 1), 60)
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def name_problems(problems: Mapping[Key, str], verdict: str) -> None:
    """One line for each cause."""
    examples = {problem: key for key, problem in reversed(list(problems.items()))}
    for problem, count in Counter(problems.values()).items():
        more = f" and {count - 1} more" if count > 1 else ""
        say(f"{examples[problem]}{more} {verdict}: {problem}", aside=True)


def not_tuned(job: Job) -> TunerError:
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
        raise TunerError(f"{len(failed)} failed; {not_tuned(failed[0])}")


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
