"""Runs cases in the benchmark's worker, and replaces it when an implementation has broken it."""

from collections.abc import Sequence
from contextlib import suppress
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
from tuner.daemon.process import DidNotStart, Killed, Worker, WorkerLost
from tuner.kernels.quant.scheme import scheme_of

_STEP_SECONDS, _HEALTH_SECONDS = 180.0, 20.0  # a step may have to compile
_PEER_SECONDS = 900.0  # on its first call, the driver may compile all of a library's PTX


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
        self._worker = self._new_worker(peers)

    def close(self) -> None:
        self._worker.stop()

    def begin(self, seconds: float, cases: Sequence[Case] = ()) -> None:
        """Wait for the worker. From then on, the cases have `seconds`."""
        try:
            self._wait_for_peers()
        except _Failed as failed:
            raise TunerError(f"the benchmark's worker failed: {failed}") from None
        self._deadline = monotonic() + seconds
        if self._device.target != CPU:
            with suppress(_Failed):  # on a card with little memory to spare, there are no floors
                self.limits = self._step("limits")
                if any(map(self._multiplies_fp8, cases)):
                    self.limits |= self._step("fp8_limit")

    def _wait_for_peers(self) -> None:
        try:
            self.absent |= self._step("missing")["peers"]
        except DidNotStart:  # an import took the process with it. One by one tells whose
            self._worker = self._new_worker([])
            for name in self.present:
                try:
                    self.absent |= self._step("load", name=name)["peers"]
                except _Failed as failed:
                    self.absent[name] = f"its import broke the process: {failed}"
                    self._worker = self._new_worker([])
            self._worker.stop()
            self._worker = self._new_worker(self.present)

    @property
    def has_time(self) -> bool:
        return monotonic() < self._deadline

    def measure(self, case: Case, config: Config | None = None) -> Row:
        """Given the shape's default as `config`, tuner runs on that and looks nothing up."""
        if not self._worker.is_alive:
            self._worker = self._new_worker(self.present)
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
        for name in self.present:
            peer = PEERS[name]
            is_needless = peer.is_fallback and errors and not self._chosen
            if case.family not in peer.families or is_needless:
                continue
            if problem := coverage_problem(case):
                row.left_out[name] = problem
                continue
            try:
                errors[name] = self._step("add_peer", _PEER_SECONDS, name=name)["error"]
            except _Failed as failed:
                if not self.has_time:
                    raise
                if not self._worker.is_alive:
                    self.absent[name] = f"from {case} on, where it broke its process: {failed}"
                    break
                row.left_out[name] = str(failed)
        return errors

    def _floor_us(self, case: Case, cost: dict[str, float]) -> float | None:
        """The rate of products is known for fp8 and 16 bits, to which 4-bit weights are widened."""
        limits = self.limits or {}
        if self._multiplies_fp8(case):
            tflops = limits.get("fp8_tflops")
        else:
            tflops = limits.get("tflops") if nbytes(case.shape["dtype"]) == 2 else None
        return tflops and max(cost["bytes"] / limits["tb_per_s"], cost["flops"] / tflops) / 1e6

    def _multiplies_fp8(self, case: Case) -> bool:
        target = self._device.target
        return case.is_quantized and scheme_of(case.shape).on(target).quantizes_activations

    def _step(
        self, method: str, seconds: float = _STEP_SECONDS, **arguments: Any
    ) -> dict[str, Any]:
        reply = self._ask(method, min(seconds, self._deadline - monotonic()), **arguments)
        if "failure" not in reply:
            return reply
        if "failure" in self._ask("check_device", _HEALTH_SECONDS):
            self._worker.stop()
        raise _Failed(reply["failure"] if self.has_time else "the budget ran out")

    def _ask(self, method: str, seconds: float, **arguments: Any) -> dict[str, Any]:
        if self._worker.is_spent:
            return {"failure": "the worker has ended"}
        try:
            return self._worker.call(method, seconds, **arguments)
        except (WorkerLost, Killed) as lost:
            return {"failure": str(lost)}

    @property
    def present(self) -> list[str]:
        return [name for name in self._peers if name not in self.absent]

    def _new_worker(self, peers: Sequence[str]) -> Worker:
        target = self._device.target
        environment = {
            **self._device.select,
            "TRITON_INTERPRET": str(int(target == CPU)),
            # No case may change its config between being checked and being timed.
            "TUNER_MODE": "off" if mode_from_environment() == "off" else "frozen",
        }
        return Worker("tuner.benchmark.worker", str(target), *peers, environment=environment)
