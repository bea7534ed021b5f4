"""Results as the tables and sentences of docs/benchmarks.md."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tuner.benchmark.peers import PEERS
from tuner.benchmark.results import Results, Row
from tuner.core.target import CPU, Target

_CASE_HEADERS = {
    "linear": ("Layer (n × k)", "Rows"),
    "attention": ("Model (heads / KV heads × size)", "Batch"),
    "moe": ("Model (experts, n, k, top-k)", "Tokens"),
}
_BLAS_LABELS = {"nvidia": "cuBLAS", "amd": "hipBLAS"}
_WORD_COLUMNS = {"Batch", "Shape", "Source", "Backend", "Peer", "Measure"}


class Table(NamedTuple):
    headers: Sequence[str]
    rows: list[Sequence[str]]

    def markdown(self) -> str:
        words = {self.headers[0], *_WORD_COLUMNS}
        rule = "|".join("---" if header in words else "--:" for header in self.headers)
        head, *body = (f"| {' | '.join(cells)} |" for cells in (self.headers, *self.rows))
        return "\n".join((head, f"|{rule}|", *body))


def tables(results: Results) -> list[Table]:
    """One for each family of cases, and then the groups."""
    return [*case_tables(results), _groups(results)]


def case_tables(results: Results) -> list[Table]:
    families: dict[str, list[Row]] = {}
    for row in results.rows:
        families.setdefault(row.group.rpartition("-")[0], []).append(row)
    return [_cases(results, rows) for rows in families.values()]


def omissions(results: Results) -> Iterator[str]:
    for peer, reason in results.absent.items():
        yield f"Left out: {_label(results, peer)}: {reason}."
    sizes: dict[tuple[str, str, str], list[str]] = {}
    for row in results.rows:
        for peer, reason in row.left_out.items():
            sizes.setdefault((row.name, peer, reason), []).append(row.size)
    for (name, peer, reason), each in sizes.items():
        yield f"Left out of {name}, {', '.join(each)}: {_label(results, peer)}: {reason}."
    yield from (f"Failed: {r.name}, {r.size}: {r.failure}." for r in results.rows if r.failure)


def notes(results: Results) -> Iterator[str]:
    """What the tables leave out, and where their figures are from."""
    yield from omissions(results)
    yield "Times are microseconds. A ratio is the peer's time over tuner's."
    if results.tuning:
        yield "Tuned {tuned} of {shapes} untuned shapes in {seconds:.0f} s.".format(
            **results.tuning
        )
    rates = "; {tb_per_s:.2f} TB/s copying, {tflops:.0f} TFLOP/s in bf16"
    rates += ", {fp8_tflops:.0f} in fp8" * ("fp8_tflops" in (results.limits or ()))
    card = results.target + (rates.format(**results.limits) if results.limits else "")
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    yield f"Measured in {results.seconds:.0f} s on {results.device} ({card}) with {versions}."
    if results.target == str(CPU):
        yield "There is no GPU here, so tuner ran on Triton's interpreter: the times mean nothing."


def progress_line(row: Row) -> str:
    times = [f"tuner {_us(row.time_us)} us ({row.source}, {row.backend})"]
    times += [f"{peer} {_us(row.peer_us(peer))} us" for peer in row.peers]
    return f"{row.name}, {row.size}: {row.failure or ', '.join(times)}"


def _cases(results: Results, rows: Sequence[Row]) -> Table:
    kernel = rows[0].kernel
    peers = [peer for peer in PEERS if any(peer in row.peers for row in rows)]
    against = {summary.group: summary.peer for summary in results.summaries()}
    headers = (
        *(("Kernel", "Shape") if rows[0].group == kernel else _CASE_HEADERS[kernel]),
        "Floor", *(_label(results, peer) for peer in peers), "tuner", "Ratio", "Source", "Backend",
    )  # fmt: skip

    def cells(row: Row) -> Sequence[str]:
        times = map(_us, (row.floor_us, *map(row.peer_us, peers), row.time_us))
        ratio = _ratio(row.ratio(against[row.group]))
        return row.name, row.size, *times, ratio, row.source or "-", row.backend or "-"

    return Table(headers, [cells(row) for row in rows])


def _groups(results: Results) -> Table:
    rows: list[Sequence[str]] = [
        (
            each.group, _label(results, each.peer) if each.peer else "none", str(each.cases),
            _ratio(each.geometric_mean), _ratio(each.least),
            _ratio(each.fastest_geometric_mean), _ratio(each.fastest_least),
        )
        for each in results.summaries()
    ]  # fmt: skip
    fastest = "Mean against fastest", "Least against fastest"
    return Table(("Group", "Peer", "Cases", "Geometric mean", "Least case", *fastest), rows)


def _label(results: Results, peer: str) -> str:
    vendors = _BLAS_LABELS if peer == "blas" else {}
    return vendors.get(Target.parse(results.target).vendor, PEERS[peer].label)


def _us(time_us: float | None) -> str:
    return "-" if time_us is None else f"{time_us:.1f}"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"
