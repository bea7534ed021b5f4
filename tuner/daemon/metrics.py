"""Prometheus metrics, on loopback only."""

from collections.abc import Iterator
from typing import Any

from tuner.core.errors import TunerError, summary
from tuner.daemon.intake import Intake
from tuner.daemon.supervisor import Shared


def serve_metrics(port: int, shared: Shared, intake: Intake) -> None:
    try:
        from prometheus_client import CollectorRegistry, start_http_server
    except ImportError:
        raise TunerError("metrics_port needs `pip install 'triton-tuner[metrics]'`") from None
    registry = CollectorRegistry()
    registry.register(_Collector(shared, intake))
    try:
        start_http_server(port, "127.0.0.1", registry)
    except OSError as error:
        raise TunerError(f"metrics_port {port} cannot be used: {summary(error)}") from None


class _Collector:
    def __init__(self, shared: Shared, intake: Intake) -> None:
        self._shared, self._intake = shared, intake

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily as Counter
        from prometheus_client.core import GaugeMetricFamily as Gauge

        shared, gains = self._shared, self._shared.store.results.gains()
        counts = {kernel: count for kernel, (count, _) in gains.items()}
        means = {kernel: gain for kernel, (_, gain) in gains.items() if gain is not None}
        families: list[tuple[Any, str, str, str, Any]] = [
            (Gauge, "jobs", "Jobs in the queue", "state", shared.store.queue.counts()),
            (Counter, "job_runs", "Runs of jobs since the start", "ending", shared.endings),
            (Counter, "trials", "Trials since the start", "outcome", shared.outcomes),
            (Gauge, "winners", "Stored winners", "kernel", counts),
            (Gauge, "gain_ratio", "Mean of default time over winner's time", "kernel", means),
        ]
        for kind, name, meaning, label, values in families:
            family = kind(f"tuner_{name}", meaning, labels=[label])
            for word, value in dict(values).items():
                family.add_metric([str(word)], value)
            yield family
        yield Counter("tuner_misses", "Miss reports since the start", value=self._intake.reports)
