"""Which config to try next, and which to promote. Pure: it runs and stores nothing."""

from tuner.search.explorer import Explorer
from tuner.search.prior import nearest_first
from tuner.search.promotion import Verdict, finalists, judge

__all__ = ["Explorer", "Verdict", "finalists", "judge", "nearest_first"]
