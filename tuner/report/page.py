"""Renders the page. It has no script and loads nothing, and every stored text is escaped."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined

import tuner
from tuner.core.fields import shape_text
from tuner.core.trial import Outcome
from tuner.report import chart
from tuner.report.comparison import HEADERS, Comparison
from tuner.report.findings import MAX_REJECTIONS, Findings, mean_of

_ABSENT = "–"
_PARTS_PER_PIECE = 500


def render(
    findings: Findings,
    model: str | None = None,
    uncovered: Sequence[str] = (),
    comparison: Comparison | None = None,
) -> Iterator[str]:
    """The page, piece by piece."""
    environment = Environment(
        loader=PackageLoader("tuner.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        mean=mean_of,
        fields=shape_text,
        duration=lambda us: chart.duration(us) if us else _ABSENT,
        gain=lambda factor: f"{factor:.2f}×" if factor else _ABSENT,
        percent=lambda share: f"{share:.0%}" if share else _ABSENT,
    )
    outcomes = findings.outcomes
    page = environment.get_template("report.html").stream(
        found=findings,
        model=model,
        uncovered=uncovered,
        comparison=comparison,
        comparison_headers=HEADERS,
        rejected={name: count for name, count in outcomes.most_common() if name != Outcome.OK},
        trials=outcomes.total() - outcomes["revoked"],
        chart=chart,
        max_rows=MAX_REJECTIONS,
        version=tuner.__version__,
        now=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
    )
    page.enable_buffering(_PARTS_PER_PIECE)
    yield from (piece.encode(errors="replace").decode() for piece in page)
    yield "\n"
