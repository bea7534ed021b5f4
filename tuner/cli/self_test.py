"""`tuner doctor --self-test`, and its report."""

import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from time import monotonic
from typing import Any

from tuner.benchmark import tables
from tuner.cli.output import print_json, print_table, say
from tuner.client.hold import Hold
from tuner.core import registry
from tuner.core.errors import BadInput, TunerError
from tuner.core.fields import shape_text
from tuner.core.home import Home
from tuner.daemon.capabilities import chosen_devices
from tuner.devices.detection import survey
from tuner.devices.findings import Findings
from tuner.diagnosis import doctor, software
from tuner.diagnosis.privacy import scrubbed
from tuner.diagnosis.self_test import NOT_RUN, SelfTest
from tuner.settings import Settings

FORMAT = 1
_MAX_NAMED = 3


def run(only: Sequence[str], as_json: bool) -> None:
    began, home, found = monotonic(), Home.from_environment(), survey()
    kernels = [registry.find(name).name for name in only] or registry.names()
    settings = Settings.load(home)
    one_of_each = {d.target: d for d in reversed(chosen_devices(found.devices, settings))}
    tests = [SelfTest(device, settings, kernels) for device in reversed(one_of_each.values())]
    if not any(test.checks for test in tests):
        raise BadInput(f"{kernels[0]} is an engine's kernel, which takes part only in the race")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    hold, is_interrupted = Hold(home), False  # a daemon's trials would disturb the race
    try:
        hold.acquire()
        for test in tests:
            test.run(partial(say, aside=True))
    except KeyboardInterrupt:
        is_interrupted = True
    finally:
        hold.release()

    problem = _problem(tests, is_interrupted)
    report = {"format": FORMAT, "ok": problem is None, **_machine(found)}
    report |= {"seconds": round(monotonic() - began, 1), "devices": list(map(_to_json, tests))}
    if as_json:
        print_json(report)
    else:
        _print(report, tests)
    if problem:
        raise TunerError(f"the self-test {problem}")


def _problem(tests: Sequence[SelfTest], is_interrupted: bool) -> str | None:
    if failed := [f"{name} on {test.device.target}" for test in tests for name in test.failures()]:
        more = [f"and {len(failed) - _MAX_NAMED} more"] * (len(failed) > _MAX_NAMED)
        return "failed: " + "; ".join([*failed[:_MAX_NAMED], *more])
    if is_interrupted or any(check.outcome == NOT_RUN for test in tests for check in test.checks):
        return "was interrupted"
    return None


def _machine(found: Findings) -> dict[str, Any]:
    """What the doctor says of the software. The home and the daemon are the user's own matter."""
    versions = doctor.versions() | {n: software.version_of(n) for n in ("vllm", "flash_attn")}
    return {
        "versions": {name: scrubbed(version) for name, version in versions.items() if version},
        "environment": {name: scrubbed(value) for name, value in doctor.variables().items()},
        "findings": [
            finding._replace(found=scrubbed(finding.found))._asdict()
            for finding in software.check_all(found)
            if finding.level != "ok"
        ],
    }


def _to_json(test: SelfTest) -> dict[str, Any]:
    race = test.race and test.race.to_json()
    return {
        **test.device.to_json(),
        "checks": list(map(asdict, test.checks)),
        "race": race and {name: race[name] for name in ("limits", "absent", "rows", "groups")},
        "race_problem": test.race_problem,
    }


def _print(report: dict[str, Any], tests: Sequence[SelfTest]) -> None:
    say(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    for name, value in report["environment"].items():
        say(f"{name}={value}")
    for finding in report["findings"]:
        say(f"{finding['level']}: {finding['found']}")
    for test in tests:
        say("")
        say(f"{test.device.name} ({test.device.target})")
        _print_checks(test)
        if test.race:
            _print_race(test)
    outcomes = Counter(check.outcome for test in tests for check in test.checks)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    say("")
    say(f"{'passed' if report['ok'] else 'FAILED'} in {report['seconds']:.0f} s; checks: {counts}")


def _print_checks(test: SelfTest) -> None:
    print_table(
        ("case", "outcome", "error", "tolerance", "us", "registers", "spills"),
        (
            (c.case, c.outcome, c.error, c.tolerance, c.time_us, c.registers, c.spills)
            for c in test.checks
        ),
    )
    for check in test.checks:
        if check.has_failed:
            say(f"Failed: {check.case}, on {shape_text(check.config or {})}: {check.detail}")
    for reason in dict.fromkeys(c.detail for c in test.checks if c.detail and not c.has_failed):
        say(f"Skipped: {reason}")


def _print_race(test: SelfTest) -> None:
    assert test.race is not None
    for table in tables.case_tables(test.race):
        say("")
        print_table(*table)
    for note in tables.omissions(test.race):
        say(note)
    if test.race_problem:
        say(f"The race ended early: {test.race_problem}")
    say("Times are microseconds, of untuned defaults. A ratio is the peer's time over tuner's.")
