"""The timing worker. It is disposable: a request holds all that is needed to answer it."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from tuner.compat.triton import patch_interpreter
from tuner.core.errors import TunerError, summary
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.target import CPU, Target
from tuner.core.trial import Outcome
from tuner.devices.torch_probe import target_of
from tuner.worker.harness import Harness
from tuner.worker.measure import Contended, ContentionProbe, check_device
from tuner.worker.serve import Reply, serve, tunable_of
from tuner.worker.verify import Wrong


class TimingWorker:
    def __init__(self, target: Target, memory_fraction: float) -> None:
        self._device = "cpu" if target == CPU else "cuda"
        self._harnesses: dict[Key, Harness] = {}
        self._is_contended: Callable[[], bool] = lambda: False
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)
        torch.seed()
        if target == CPU:
            patch_interpreter()
        else:
            if not torch.cuda.is_available():
                raise TunerError(f"torch {torch.__version__} sees no GPU; try `tuner doctor`")
            if (found := target_of(0)) != target:
                raise TunerError(f"torch sees {found} where {target} was detected")
            torch.cuda.set_per_process_memory_fraction(float(memory_fraction))
            self._is_contended = ContentionProbe().is_contended

    def probe(self) -> Reply:
        return {"disturbed": self._is_contended()}

    def prepare(self, key: list[str], wanted: list[list[str]], served: Any = None) -> Reply:
        """Make the inputs for `key`, and let go of those that are no longer `wanted`."""
        known, kept = Key(*key), {Key(*each) for each in wanted}
        self._harnesses = {each: held for each, held in self._harnesses.items() if each in kept}
        if known not in self._harnesses:
            tunable = tunable_of(known)
            try:
                harness = Harness(tunable, known.bucket, self._device, served=served)
            except torch.OutOfMemoryError:
                harness = None  # retried outside this block, whose traceback holds the tensors
            if harness is None:
                self._harnesses.clear()
                harness = Harness(tunable, known.bucket, self._device, served=served)
            self._harnesses[known] = harness
        disagreements = self._harnesses[known].disagreements.items()
        return {
            "held_bytes": torch.cuda.memory_reserved() if self._device == "cuda" else 0,
            "disagreements": [{"config": c, "detail": detail} for c, detail in disagreements],
        }

    def incumbent(self, key: list[str]) -> Reply:
        known = Key(*key)
        return {"config": tunable_of(known).incumbent(known.bucket)}

    def trial(self, key: list[str], config: dict[str, Any], patient: bool = True) -> Reply:
        """The probe takes as long as the timing, so it is only for those who would wait."""

        def attempt(harness: Harness) -> Reply:
            error, time_us = harness.check(Config(config)), harness.time(Config(config))
            is_disturbed = patient and self._is_contended()
            return {"error": error, "time_us": time_us, "disturbed": is_disturbed}

        return self._guarded(Key(*key), attempt)

    def race(
        self, key: list[str], configs: list[dict[str, Any]], patient: bool, sample: Any = None
    ) -> Reply:
        is_contended = self._is_contended if patient else lambda: False
        racers = list(map(Config, configs))

        def attempt(harness: Harness) -> Reply:
            if sample is None:
                return {"rounds": harness.race(racers, is_contended)}
            return {"rounds": harness.race_at(sample, racers), "disturbed": is_contended()}

        return self._guarded(Key(*key), attempt)

    def audit(self, key: list[str], config: dict[str, Any]) -> Reply:
        return self._guarded(Key(*key), lambda harness: {"error": harness.audit(Config(config))})

    def recheck(self, key: list[str], probes: list[list[Any]], patient: bool) -> Reply:
        """Each probe is a shape, the configs to audit there and those to race. The top is first."""
        known = Key(*key)

        def attempt(harness: Harness) -> Reply:
            tunable, errors, times = tunable_of(known), dict[Config, float](), list[list[float]]()
            for shape, audited, raced in probes:
                if times:
                    del harness  # so that only the top's inputs and one more set are ever held
                    harness = Harness(tunable, shape, self._device, is_timed=bool(raced))
                found, its_times = harness.recheck([*map(Config, audited)], [*map(Config, raced)])
                errors |= {c: max(error, errors.get(c, 0)) for c, error in found.items()}
                times.append(its_times)
            is_disturbed = patient and self._is_contended()
            return {"errors": list(errors.values()), "times": times, "disturbed": is_disturbed}

        reply = self._guarded(known, attempt)
        self._harnesses.pop(known, None)  # a hundred other rechecks may be waiting their turn
        return reply

    def _guarded(self, key: Key, attempt: Callable[[Harness], Reply]) -> Reply:
        """A config's failure becomes an outcome. The daemon replaces the worker after a crash."""
        try:
            return {"outcome": Outcome.OK, **attempt(self._harnesses[key])}
        except Contended:
            return {"disturbed": True}
        except Wrong as wrong:
            self._harnesses.clear()  # it may have written where it should not
            whose = {} if wrong.config is None else {"config": wrong.config}
            return {"outcome": Outcome.WRONG, "error": wrong.error, "detail": str(wrong), **whose}
        except torch.OutOfMemoryError as error:
            failure = {"outcome": Outcome.NO_MEMORY, "detail": summary(error, 200)}
        except Exception as error:
            if not self._device_survived():
                cause = str(error).strip().partition("\n")[0]
                return {"outcome": Outcome.CRASHED, "detail": cause[:300]}
            self._harnesses.pop(key, None)  # it may have stopped with its inputs half written
            return {"outcome": Outcome.UNFIT, "detail": summary(error)}
        if len(self._harnesses) == 1:
            return failure
        self._harnesses = {key: self._harnesses[key]}  # the other shapes' inputs were in its way
        return self._guarded(key, attempt)

    def _device_survived(self) -> bool:
        try:
            check_device(self._device)
        except Exception:
            return False
        return True


if __name__ == "__main__":
    serve(lambda: TimingWorker(Target.parse(sys.argv[1]), float(sys.argv[2])))
