"""Runs cases in the benchmark's worker, and replaces it when an implementation has broken it."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from tuner.benchmark.peers import PEERS, coverage_problem
from tuner.benchmark.results import Row
from tuner.benchmark.suite import Case
from tuner.client.session import mode_from_environment
from tuner.core.dtypes import nbytes
from tuner.core.errors import TunerError
from tuner.core.space import Config
from tuner.core.target import CPU, Device
from tuner.daemon.process import Killed, Worker, WorkerLost

_STEP_SECONDS, _HEALTH_SECONDS = 180.0, 20.0  # a step may have to compile


class _Failed(Exception):
    """A request failed. If that broke the worker, it has been stopped."""


class Runner:
    """Its worker imports the peers at once, but looks up no winner before the first case."""

    def __init__(self, device: Device, peers: Sequence[str], *, chosen: bool) -> None:
        """Peers that were `chosen` by name run even where they are only a fallback."""
        self._device, self._peers, self._chosen = device, peers, chosen
        self.absent: dict[str, str] = {}  # peers that take no further part, and why
        self.limits: dict[str, float] | None = None
        self._deadline = float("inf")
        self._worker = self._new_worker()

    def close(self) -> None:
        self._worker.stop()

    def begin(self, seconds: float) -> None:
        """Wait for the worker. From then on, the cases have `seconds`."""
        try:
            self.absent |= self._step("missing")["peers"]
        except _Failed as failed:
            raise TunerError(f"the benchmark's worker failed: {failed}") from None
        self._deadline = monotonic() + seconds
        try:
            self.limits = None if self._device.target == CPU else self._step("limits")
        except _Failed:  # on a card with little memory to spare, the cases go without floors
            self.limits = None

    @property
    def has_time(self) -> bool:
        return monotonic() < self._deadline

    def measure(self, case: Case, config: Config | None = None) -> Row:
        """Given the shape's default as `config`, tuner runs on that and looks nothing up."""
        if not self._worker.is_alive:
            self._worker = self._new_worker()
        row = Row(case.group, case.name, case.size, case.kernel, case.shape)
        try:
            row.floor_us = self._floor_us(case, self._step("prepare", case=case))
            ours = self._step("add_tuner", config=config)
            errors = self._add_peers(case, row)
            if not self._worker.is_alive and self.has_time:
                return self.measure(case, config)  # without the peer that broke it
            times = self._step("race")["times"]
        except _Failed as failed:
            row.failure = str(failed)
            return row
        row.source, row.backend, row.config = ours["source"], ours["backend"], ours["config"]
        row.time_us, row.error = times["tuner"], ours["error"]
        row.peers = {name: {"time_us": times[name], "error": errors[name]} for name in errors}
        return row

    def _add_peers(self, case: Case, row: Row) -> dict[str, float]:
        """The errors of the peers that pass the gate."""
        errors: dict[str, float] = {}
        for name in self._present():
            peer = PEERS[name]
            if peer.kernel != case.kernel or (peer.is_fallback and errors and not self._chosen):
                continue
            if problem := coverage_problem(case):
                row.left_out[name] = problem
                continue
            try:
                errors[name] = self._step("add_peer", name=name)["error"]
            except _Failed as failed:
                if not self.has_time:
                    raise
                if not self._worker.is_alive:
                    self.absent[name] = f"from {case} on, where it broke its process: {failed}"
                    break
                row.left_out[name] = str(failed)
        return errors

    def _floor_us(self, case: Case, cost: dict[str, float]) -> float | None:
        """The rate of products is known for 16-bit operands only."""
        if self.limits is None or case.is_quantized or nbytes(case.shape["dtype"]) != 2:
            return None
        rates = self.limits["tb_per_s"], self.limits["tflops"]
        return max(cost["bytes"] / rates[0], cost["flops"] / rates[1]) / 1e6

    def _step(self, method: str, **arguments: Any) -> dict[str, Any]:
        reply = self._ask(method, min(_STEP_SECONDS, self._deadline - monotonic()), **arguments)
        if "failure" not in reply:
            return reply
        if "failure" in self._ask("check_device", _HEALTH_SECONDS):
            self._worker.stop()
        raise _Failed(reply["failure"] if self.has_time else "the budget ran out")

    def _ask(self, method: str, seconds: float, **arguments: Any) -> dict[str, Any]:
        if not self._worker.is_alive:
            return {"failure": "the worker has ended"}
        try:
            return self._worker.call(method, seconds, **arguments)
        except (WorkerLost, Killed) as lost:
            return {"failure": str(lost)}

    def _present(self) -> list[str]:
        return [name for name in self._peers if name not in self.absent]

    def _new_worker(self) -> Worker:
        target = self._device.target
        environment = {
            **self._device.select,
            "TRITON_INTERPRET": str(int(target == CPU)),
            # No case may change its config between being checked and being timed.
            "TUNER_MODE": "off" if mode_from_environment() == "off" else "frozen",
        }
        arguments = (str(target), *self._present())
        return Worker("tuner.benchmark.worker", *arguments, environment=environment)
