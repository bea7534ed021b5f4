"""Joins a Ray cluster that is already running, and finds its free GPUs."""

import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any
from urllib.parse import urlsplit

from tuner.core.errors import BadInput, TunerError, quoted, summary

_KNOCK_SECONDS, _RELEASE_SECONDS = 5.0, 3.0
_TOKEN_HINT = "; a cluster that asks for a token needs RAY_AUTH_MODE=token"


def read_address(text: str) -> str:
    """Ray would take an empty address, or `local`, as an order to start a cluster."""
    address = text.strip()
    if address.lower() == "auto":
        return "auto"
    _host_and_port(address)
    return address


@contextmanager
def joined(address: str) -> Iterator[dict[str, int]]:
    """Yields the number of GPUs of each node."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise TunerError("`tuner fleet tune` needs `pip install 'triton-tuner[ray]'`") from None
    if address != "auto":
        _knock(address)
    with redirect_stdout(sys.stderr):  # Ray prints its warnings where our data goes
        try:
            ray.init(
                address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR
            )
        except Exception as error:
            hint = "" if "RAY_AUTH_MODE" in os.environ else _TOKEN_HINT
            raise TunerError(f"Ray at {address} cannot be joined: {summary(error)}{hint}") from None
        try:
            yield {
                node["NodeID"]: _gpus(node["Resources"]) for node in ray.nodes() if node["Alive"]
            }
        finally:
            ray.shutdown()


def free_gpus(limit: int | None) -> int:
    """Those of a run that has just ended count as taken for a moment."""
    import ray

    total, deadline = _gpus(ray.cluster_resources()), time.monotonic() + _RELEASE_SECONDS
    wanted = min(total, limit or total)
    while (free := _gpus(ray.available_resources())) < wanted and time.monotonic() < deadline:
        time.sleep(0.1)
    if not free:
        raise TunerError(f"none of the cluster's {total} GPUs is free")
    return min(free, wanted)


def _gpus(resources: Any) -> int:
    return int(resources.get("GPU", 0))


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if address.startswith("ray://") else f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address.removeprefix("ray://"):
            return parts.hostname.encode("idna").decode(), parts.port
    except ValueError:
        pass
    raise BadInput(f"--address must be auto, HOST:PORT or ray://HOST:PORT, not {quoted(address)}")


def _knock(address: str) -> None:
    """Ray would try a dead address for minutes."""
    try:
        socket.create_connection(_host_and_port(address), _KNOCK_SECONDS).close()
    except OSError as error:
        raise TunerError(f"Ray at {address} cannot be reached: {summary(error)}") from None
