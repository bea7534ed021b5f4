"""AMD GPUs: amdsmi's and the kernel's lists, merged, then seen through masks and overrides."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.core.target import Device, Target
from tuner.devices import child, environment, installed, kfd
from tuner.devices.environment import ARCH_OVERRIDE, CUDA_MASK, HIP_MASK, ROCR_MASK
from tuner.devices.findings import Findings
from tuner.devices.kfd import Card

DEV = Path("/dev")
_MAX_UNITS = 9999  # as many as a target can spell


def probe() -> Findings:
    if environment.hides_all(os.environ.get(ROCR_MASK)):
        return Findings()
    if environment.hides_all(environment.hip_mask()):
        return Findings()
    problems = []
    try:
        reported = _amdsmi_cards() if installed.has_amdsmi() else []
    except child.ProbeFailed as error:
        reported = []
        problems.append(str(error))
    nodes = kfd.cards(environment.sysfs())
    # The runtime counts the nodes that it can open, which amdsmi does not go by.
    cards = [_enriched(node, reported) for node in nodes if can_open(node)] if nodes else reported
    if nodes and not cards:
        problems.append(f"there are AMD GPUs, but no access to {DEV}/kfd and {DEV}/dri/renderD*")
    found = visible_devices(cards, "amdsmi" if reported else "kfd")
    return replace(found, problems=problems + found.problems)


def visible_devices(cards: list[Card], source: str) -> Findings:
    """`cards` are in the runtime's order, before any mask."""
    uuids = [card.uuid for card in cards]
    left = environment.visible(os.environ.get(ROCR_MASK), uuids)
    chosen = environment.visible(environment.hip_mask(), [uuids[position] for position in left])
    found = Findings(source=source)
    for index, position in enumerate(left[entry] for entry in chosen):
        card = cards[position]
        arch = _overridden_arch(card) or card.arch
        if not arch or not 0 < card.units <= _MAX_UNITS:
            missing = "compute-unit count" if arch else "architecture"
            found.problems.append(f"the {missing} of the AMD GPU at {card.address} is unknown")
            found.complete = False
            continue
        select = {ROCR_MASK: str(position), HIP_MASK: "0", CUDA_MASK: "0"}
        name = card.name or f"AMD {card.arch or arch}"
        found.devices.append(Device(index, Target(arch, card.units), name, card.identity, select))
    return found


def _overridden_arch(card: Card) -> str:
    version = os.environ.get(f"{ARCH_OVERRIDE}_{card.node}") or os.environ.get(ARCH_OVERRIDE, "")
    match = re.fullmatch(r"([0-9]{1,2})\.([0-9]{1,2})\.([0-9]{1,2})", version.strip())
    return kfd.arch_name(*map(int, match.groups())) if match else ""


def can_open(node: Card) -> bool:
    needed = [DEV / "kfd"]
    if node.render_minor:
        needed.append(DEV / f"dri/renderD{node.render_minor}")
    return all(os.access(path, os.R_OK | os.W_OK) for path in needed)


def _enriched(node: Card, reported: list[Card]) -> Card:
    """The kernel's numbers stand where it has them: they are the ones torch will see."""
    same = next((card for card in reported if card.address == node.address), None)
    sibling = same or next((card for card in reported if card.slot == node.slot), None)
    if not sibling:
        return node
    units = node.units or (same.units if same else 0)
    return replace(
        node, arch=node.arch or sibling.arch, units=units, name=sibling.name or node.name
    )


def _amdsmi_cards() -> list[Card]:
    """In HIP's order, which amdsmi tells from ROCm 6.4, and KFD's node numbers imply before."""
    rows = child.ask("amdsmi")
    for topic, field in (("enumeration", "hip_id"), ("kfd", "node_id")):
        if all(_integer(row, topic, field) is not None for row in rows):
            rows.sort(key=lambda row: row[topic][field])
            break
    return kfd.distinct(_amdsmi_card(row) for row in rows)


def _amdsmi_card(row: dict[str, Any]) -> Card:
    asic = row.get("asic", {})
    address = row.get("address") or "unknown.0"
    if partition := _integer(row, "kfd", "current_partition_id"):
        address = f"{address.rpartition('.')[0]}.{partition}"
    name = str(asic.get("market_name", "")).strip()
    return Card(
        address=address,
        arch=_amdsmi_arch(str(asic.get("target_graphics_version", ""))),
        units=_integer(row, "asic", "num_compute_units") or 0,
        name="" if name == "N/A" or name.startswith("0x") else name,
        uuid=row.get("enumeration", {}).get("hip_uuid", ""),
        node=_integer(row, "kfd", "node_id"),
    )


def _amdsmi_arch(version: str) -> str:
    # ROCm 6.3 prints the stepping in decimal: gfx90a reads gfx9010.
    if match := re.fullmatch(r"gfx9([0-9])(1[0-5])", version):
        return kfd.arch_name(9, int(match[1]), int(match[2]))
    return version if re.fullmatch(r"gfx([6-9]|1[0-9])[0-9a-f]{2}", version) else ""


def _integer(row: dict[str, Any], topic: str, field: str) -> int | None:
    """None for what amdsmi calls "N/A", or leaves at the largest number."""
    value = row.get(topic, {}).get(field)
    return value if isinstance(value, int) and 0 <= value < 0xFFFF else None
