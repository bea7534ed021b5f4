"""The self-test: every default against its reference, then a short race against the peers.

It runs in the daemon's kind of workers and the benchmark's, but on no database.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from tuner.benchmark import suite, tables
from tuner.benchmark.peers import peers_for
from tuner.benchmark.results import Results
from tuner.benchmark.runner import Runner
from tuner.core import registry
from tuner.core.build import own_cache
from tuner.core.errors import TunerError
from tuner.core.fields import Shape
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.target import CPU, Device
from tuner.core.trial import Outcome, Trial
from tuner.daemon.admission import Admission
from tuner.daemon.compilers import Compiled, Compilers
from tuner.daemon.process import DidNotStart, Postponed
from tuner.daemon.timing import Probe, TimingClient
from tuner.diagnosis.cases import Case, cases_for, is_small
from tuner.diagnosis.privacy import scrubbed
from tuner.settings import Settings

SKIPPED, NOT_RUN = "skipped", "not run"

_RACE_SECONDS = 60.0
_MAX_FAILED_STARTS = 3  # in a row. After a hang, the driver may need a moment to reset the card


@dataclass
class Check:
    case: str
    kernel: str
    config: Config | None
    outcome: str = NOT_RUN  # or SKIPPED, or an Outcome
    error: float | None = None
    tolerance: float | None = None
    time_us: float | None = None
    registers: int | None = None
    spills: int | None = None
    detail: str = ""

    @property
    def has_failed(self) -> bool:
        return self.outcome not in (Outcome.OK, SKIPPED, NOT_RUN)


@dataclass
class SelfTest:
    """Of one device. `checks` and `race` are filled as it runs, so a part can be reported too."""

    device: Device
    settings: Settings
    kernels: Sequence[str]
    checks: list[Check] = field(default_factory=list)
    race: Results | None = None
    race_problem: str | None = None  # why it has no rows, or not all

    def __post_init__(self) -> None:
        target = self.device.target
        self._cases = cases_for(target, self.kernels)
        self.checks = [Check(case.name, case.kernel, case.config) for case in self._cases]
        for case, check in zip(self._cases, self.checks, strict=True):
            if detail := case.skipped or case.failure:
                check.outcome = SKIPPED if case.skipped else Outcome.UNFIT
                check.detail = scrubbed(detail)
        racers = [] if is_small(target) else suite.short_suite()
        self.racers = [case for case in racers if case.kernel in self.kernels]
        self._failed_starts = 0

    def failures(self) -> list[str]:
        rows = self.race.rows if self.race else []
        failed = [f"{row.kernel} {row.name}, {row.size}" for row in rows if row.failure]
        return [check.case for check in self.checks if check.has_failed] + failed

    def run(self, progress: Callable[[str], None]) -> None:
        """Binaries go to the cache that applications use, and so put that to the test too."""
        with ExitStack() as stack:
            compilers = stack.enter_context(closing(Compilers(self.settings, own_cache())))
            compiling = {
                place: self._compile(compilers, case)
                for place, case in enumerate(self._cases)
                if self.checks[place].outcome == NOT_RUN
            }
            if not self.racers:
                self._check_all(compiling, compilers.cache, progress)
                return
            # The race's worker imports the engine, and its kernels compile, during the checks.
            peers = peers_for(self.racers)
            runner = stack.enter_context(closing(Runner(self.device, peers, chosen=False)))
            racing = [compilers.submit(*self._default_of(c), shape=c.shape) for c in self.racers]
            self._check_all(compiling, compilers.cache, progress)
            wait(racing)
            self._race(runner, progress)

    def _compile(self, compilers: Compilers, case: Case) -> list[Future[Compiled]]:
        assert case.key is not None and case.config is not None
        if self.device.target == CPU or not registry.of(case.key).compiles_ahead:
            return []
        return [compilers.submit(case.key, case.config, shape=s) for s in self._shapes(case.key)]

    def _shapes(self, key: Key) -> list[Shape]:
        """The top of the bucket, and its ragged low end."""
        low = registry.of(key).low_end(key.bucket)
        return (
            [key.bucket] if is_small(self.device.target) or low == key.bucket else [key.bucket, low]
        )

    def _check_all(
        self,
        compiling: dict[int, list[Future[Compiled]]],
        cache: Path,
        progress: Callable[[str], None],
    ) -> None:
        # A home of its own: the user's may be read-only, and is held against the daemon's workers.
        with tempfile.TemporaryDirectory(prefix="tuner-self-test-") as folder:
            home = Home(Path(folder))
            admission = Admission(self.device, home, self.settings, background=False)
            with closing(TimingClient(self.device, home, self.settings, admission, cache)) as timer:
                timer.warm_up()
                for count, place in enumerate(_as_compiled(compiling), 1):
                    check = self.checks[place]
                    self._check(timer, self._cases[place], compiling[place], check)
                    check.detail = scrubbed(check.detail)
                    line = f"[{count}/{len(compiling)}] {check.case}: {check.outcome}"
                    progress(f"{line}: {check.detail}" if check.detail else line)
                    if self._failed_starts >= _MAX_FAILED_STARTS:
                        return

    def _check(
        self, timer: TimingClient, case: Case, compiling: list[Future[Compiled]], check: Check
    ) -> None:
        try:
            compiled = [future.result() for future in compiling]
            binaries = [binary for each in compiled for binary in each.binaries]
            check.registers = max((b.registers for b in binaries if b.registers), default=None)
            check.spills = max((b.spills for b in binaries if b.spills is not None), default=None)
            if unfit := next((each for each in compiled if each.problem), None):
                check.outcome, check.detail = unfit.outcome, unfit.problem or ""
                return
            self._measure(timer, case, check, is_compiled=bool(compiled))
            self._failed_starts = 0
        except (TunerError, Postponed) as error:
            self._failed_starts = self._failed_starts + 1 if isinstance(error, DidNotStart) else 0
            check.outcome, check.detail = Outcome.UNFIT, str(error)

    def _measure(self, timer: TimingClient, case: Case, check: Check, *, is_compiled: bool) -> None:
        key, config, target = case.key, case.config, self.device.target
        assert key is not None and config is not None
        seconds = self.settings.trial_seconds
        if target != CPU and not is_compiled:
            seconds += self.settings.compile_seconds
        top, *others = self._shapes(key)
        probes = [Probe(top, [config], [config]), *(Probe(s, [config], []) for s in others)]
        with timer.holding(key, lambda config, detail: None):
            # On a card, many calls and a graph's replay, since a race may seldom show.
            found = (
                timer.trial(key, config, seconds)
                if is_small(target)
                else timer.recheck(key, probes, seconds)
            )
        with suppress(Exception):  # a tolerance that is no number has failed the case above
            check.tolerance = float(registry.of(key).tolerance(top))
        if isinstance(found, Trial):
            check.outcome, check.error, check.detail = found.outcome, found.error, found.detail
            check.time_us = None if target == CPU else found.time_us
        else:
            check.outcome, check.error = Outcome.OK, found.errors[config]
            check.time_us = found.times[0][config]

    def _default_of(self, case: suite.Case) -> tuple[Key, Config]:
        key = case.key(self.device.target)
        return key, Config(registry.of(key).default(key.bucket, self.device.target))

    def _race(self, runner: Runner, progress: Callable[[str], None]) -> None:
        race = self.race = Results(self.device.name, str(self.device.target), {})
        try:
            runner.begin(_RACE_SECONDS)
            race.limits, began = runner.limits, monotonic()
            for case in self.racers:
                row = runner.measure(case, self._default_of(case)[1])
                if row.failure and not runner.has_time:
                    raise TunerError(f"its {_RACE_SECONDS:.0f} s ran out")
                row.failure = row.failure and scrubbed(row.failure)
                row.left_out = {peer: scrubbed(why) for peer, why in row.left_out.items()}
                race.rows.append(row)
                race.seconds = monotonic() - began
                progress(f"[race] {tables.progress_line(row)}")
        except (TunerError, Postponed) as error:
            self.race_problem = scrubbed(str(error))
        finally:
            race.absent = {peer: scrubbed(why) for peer, why in runner.absent.items()}


def _as_compiled(compiling: dict[int, list[Future[Compiled]]]) -> Iterator[int]:
    yield from (place for place, futures in compiling.items() if not futures)
    last = {futures[-1]: place for place, futures in compiling.items() if futures}
    yield from map(last.__getitem__, as_completed(last))
