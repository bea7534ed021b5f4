"""Addresses are checked before Ray is imported."""

import sys

import pytest

from tuner.core.errors import BadInput, TunerError
from tuner.fleet.cluster import joined, read_address


@pytest.mark.parametrize("text", ["auto", "head:6379", "[::1]:6379", "ray://127.0.0.1:10001"])
def test_an_address_may_be_padded(text):
    assert read_address(f" {text}\n") == text


@pytest.mark.parametrize(
    "text",
    ["", "local", "head", ":6379", "head:0", "head:99999", "http://head:8265", "a..b:1", "[:1"],
)
def test_what_would_start_a_cluster_or_names_none_is_refused(text):
    with pytest.raises(BadInput, match="--address must be"):
        read_address(text)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    with pytest.raises(TunerError, match=r"triton-tuner\[ray\]"), joined("auto"):
        pass
