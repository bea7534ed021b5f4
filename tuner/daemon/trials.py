"""The trials of one job: each is compiled, run and stored, and what they show is kept."""

from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future

from tuner.core import registry
from tuner.core.errors import TunerError
from tuner.core.fields import Shape
from tuner.core.key import Key
from tuner.core.space import TRITON, Config
from tuner.core.target import CPU, Target
from tuner.core.trial import Outcome, Phase, Trial
from tuner.daemon.compilers import Compiled, Compilers
from tuner.daemon.process import MachineFault
from tuner.daemon.timing import TimingClient
from tuner.settings import Settings

_GRACE_SECONDS = 60.0
_MAX_FAULTS_PER_CONFIG = 3  # then the job goes on without it: it may be what exhausts the host
_MAX_EXTRA_SPILLS = 64  # registers, beyond the timed config that spills least
_CALLS_PER_REQUEST = 16  # about as many as a race or an audit makes of a slow config


class Trials:
    """Every trial goes to `store` at once, so a run that is cut off can be resumed.

    `faults` counts the machine faults under each config, over all runs of this job.
    """

    def __init__(
        self,
        key: Key,
        timer: TimingClient,
        compilers: Compilers,
        settings: Settings,
        store: Callable[[Trial], None],
        faults: Counter[Config],
    ) -> None:
        self.key, self.timer, self._compilers, self._settings = key, timer, compilers, settings
        self._store_trial, self._faults = store, faults
        self.tunable, self.target, self.shape = (
            registry.of(key),
            Target.parse(key.target),
            key.bucket,
        )
        self.times: dict[Config, float] = {}  # of the configs that have not failed
        self.excluded: set[Config] = set()
        self.in_use: Collection[Config] = ()  # by applications, now
        self.last_failure = "none is allowed"
        self.searched = 0
        self._spills: dict[Config, int] = {}
        self._unconfirmed: list[Trial] = []  # failures that may be the machine's

    def run(self, config: Config, phase: Phase, compiling: Future[Compiled]) -> Trial | None:
        """The trial, if the config has passed it."""
        if config in self.excluded:
            return None
        try:
            compiled = compiling.result()
            if (
                problem := compiled.problem or self._spill_problem(config, phase, compiled)
            ) is None:
                trial, is_certain = self._measure(config, phase), True
            else:
                trial = Trial(config, phase, compiled.outcome, detail=problem)
                is_certain = not compiled.timed_out
        except MachineFault as fault:
            self._faults[config] += fault.outcome is not None
            if fault.outcome is None or self._faults[config] < _MAX_FAULTS_PER_CONFIG:
                raise
            detail = f"{fault}, {_MAX_FAULTS_PER_CONFIG} times"
            trial, is_certain = Trial(config, phase, fault.outcome, detail=detail), False
        if is_certain:
            self.record(trial)
        else:
            self._unconfirmed.append(trial)
            self.note(trial)
        return None if config in self.excluded else trial

    def compile(self, config: Config, shape: Shape | None = None) -> Future[Compiled]:
        if self._compiles_ahead(config):
            return self._compilers.submit(self.key, config, shape=shape)
        nothing: Future[Compiled] = Future()
        nothing.set_result(Compiled([]))
        return nothing

    def is_allowed(self, config: Config) -> bool:
        if config in self.excluded or not self._settings.allows_backend(config.backend):
            return False
        if self.target == CPU and config.backend != TRITON:
            return False
        return self.tunable.allows(config, self.shape, self.target)

    def time_limit(self, config: Config) -> float:
        limit = self._settings.trial_seconds
        if self.target != CPU and not self._compiles_ahead(config):
            limit += self._settings.compile_seconds
        return limit + _CALLS_PER_REQUEST * self.times.get(config, 0) / 1e6

    def record(self, trial: Trial) -> None:
        """A config fails once. It may have been found to disagree during this very trial."""
        if trial.config not in self.excluded:
            self._store_trial(trial)
            self.note(trial)

    def note(self, trial: Trial) -> None:
        self.searched += trial.phase is Phase.SEARCH
        if not trial.ok:
            self.times.pop(trial.config, None)
            self.excluded.add(trial.config)
            self.last_failure = f"{trial.outcome}: {trial.detail}"
        elif trial.phase is not Phase.SAMPLE and trial.time_us and self.is_allowed(trial.config):
            self.times[trial.config] = trial.time_us

    def note_disagreement(self, config: Config, detail: str) -> None:
        """The timing worker repeats these with every request."""
        self.record(Trial(config, Phase.SEARCH, Outcome.WRONG, detail=detail))

    def confirm_failures(self) -> None:
        """Kills and compile timeouts are their configs' only if Triton has been seen to work."""
        if self._unconfirmed and not any(config.backend == TRITON for config in self.times):
            raise TunerError(f"no Triton config runs here: {self._unconfirmed[-1].detail}")
        for trial in self._unconfirmed:
            self._store_trial(trial)

    def _measure(self, config: Config, phase: Phase) -> Trial:
        run = self.timer.audit if phase is Phase.AUDIT else self.timer.trial
        variants = len(self.tunable.variants(self.shape)) if phase is Phase.AUDIT else 0
        seconds = (1 + variants) * self.time_limit(config)
        trial = run(self.key, config, seconds)
        if trial.outcome is Outcome.HUNG and config in self.in_use:
            # A ban is for good, and what applications run is more likely slow than stuck.
            trial = run(self.key, config, seconds + _GRACE_SECONDS)
        return trial

    def _spill_problem(self, config: Config, phase: Phase, compiled: Compiled) -> str | None:
        """AMD only: an NVIDIA binary tells its stack's size, which is not all spills."""
        if self.target.vendor != "amd" or phase is not Phase.SEARCH or not compiled.binaries:
            return None
        spills = self._spills[config] = max(binary.spills or 0 for binary in compiled.binaries)
        least = min((self._spills[c] for c in self.times if c in self._spills), default=spills)
        is_hopeless = spills > least + _MAX_EXTRA_SPILLS and config not in self.in_use
        return f"it spills {spills} registers" if is_hopeless else None

    def _compiles_ahead(self, config: Config) -> bool:
        return self.target != CPU and config.backend == TRITON and self.tunable.compiles_ahead
