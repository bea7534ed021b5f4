"""The daemon's Prometheus metrics."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from statistics import fmean
from typing import Any, NamedTuple

from tuner.core.errors import TunerError, summary
from tuner.daemon.intake import Intake
from tuner.daemon.scheduler import Scheduler
from tuner.db import Store
from tuner.exchange.keys import Standing, Versions


class WinnerCounts(NamedTuple):
    """By kernel. Winners that are superseded count nowhere."""

    current: Mapping[str, int]
    outdated: Mapping[str, int]
    mean_gain: Mapping[str, float]  # of the current ones over the default


def count_winners(store: Store) -> WinnerCounts:
    versions, counts = Versions(store.results), Counter[tuple[str, Standing]]()
    gains: dict[str, list[float]] = defaultdict(list)
    for each in store.results.summaries():
        standing = versions.standing(each.key)
        counts[each.key.kernel, standing] += 1
        if standing is Standing.TUNED and each.default_us and each.time_us:
            gains[each.key.kernel].append(each.default_us / each.time_us)
    kernels = sorted({kernel for kernel, _ in counts})
    return WinnerCounts(
        {kernel: counts[kernel, Standing.TUNED] for kernel in kernels},
        {kernel: counts[kernel, Standing.OUTDATED] for kernel in kernels},
        {kernel: fmean(its) for kernel, its in gains.items()},
    )


class Metrics:
    """A Prometheus collector."""

    def __init__(self, store: Store, scheduler: Scheduler, intake: Intake) -> None:
        self._store, self._scheduler, self._intake = store, scheduler, intake
        # Counting reads every winner, so it is done once for each revision of the database.
        self._winners_at = lru_cache(maxsize=1)(lambda _stamp: count_winners(store))

    def serve(self, address: str, port: int) -> None:
        try:
            from prometheus_client import CollectorRegistry, start_http_server
        except ImportError:
            raise TunerError("metrics_port needs `pip install 'triton-tuner[metrics]'`") from None
        registry = CollectorRegistry()
        registry.register(self)
        try:
            start_http_server(port, address, registry)
        except OSError as error:
            where = f"metrics_port {port} of metrics_address {address}"
            raise TunerError(f"{where} cannot be used: {summary(error)}") from None

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily as Total
        from prometheus_client.core import GaugeMetricFamily as Gauge

        scheduler = self._scheduler
        current, outdated, gains = self._winners_at(self._store.feed.stamp())
        families: list[tuple[Any, str, str, str, Any]] = [
            (Gauge, "jobs", "Jobs in the queue", "state", self._store.queue.counts()),
            (Total, "job_runs", "Runs of jobs since the start", "ending", scheduler.job_endings),
            (Total, "trials", "Trials since the start", "outcome", scheduler.trial_outcomes),
            (Gauge, "winners", "Winners of the installed kernel and Triton", "kernel", current),
            (Gauge, "outdated_winners", "Others, whose shape has no such one", "kernel", outdated),
            (Gauge, "gain_ratio", "Mean of default time over winner's time", "kernel", gains),
        ]
        for kind, name, meaning, label, values in families:
            family = kind(f"tuner_{name}", meaning, labels=[label])
            for word, value in dict(values).items():
                family.add_metric([str(word)], value)
            yield family
        yield Total("tuner_misses", "Miss reports since the start", value=self._intake.reports)
