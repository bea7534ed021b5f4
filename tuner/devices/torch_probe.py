"""Targets from torch, for a process that has it loaded. They equal the ones `detect` gives."""

import os
from typing import Any

import torch

from tuner.core.target import Target
from tuner.devices import environment, kfd


def target_of(index: int | None) -> Target:
    """Of `cuda:index`, or of the current device."""
    properties = torch.cuda.get_device_properties(index)
    if not torch.version.hip:
        return Target(f"sm_{properties.major}{properties.minor}", properties.multi_processor_count)
    arch = properties.gcnArchName.partition(":")[0]
    # All partitions of a card are the same size, so any of them will do.
    card = next((card for card in _cards_in_slot(properties) if card.units), None)
    if card:
        return Target(arch, card.units)
    return Target(arch, properties.multi_processor_count * (2 if _counts_pairs(arch) else 1))


def identity_of(index: int) -> str:
    """The `Device.identity` of `cuda:index`. torch cannot tell an AMD card's partitions apart."""
    properties = torch.cuda.get_device_properties(index)
    if not torch.version.hip:
        from tuner.devices import nvidia

        return nvidia.identity(str(properties.uuid), properties.name)
    cards = _cards_in_slot(properties)
    return cards[0].identity if cards else f"amd-{_slot(properties) or f'unknown:{index}'}.0"


def _counts_pairs(arch: str) -> bool:
    """On RDNA (gfx10 and later) the runtime counts workgroup processors, of two units each."""
    enabled = os.environ.get("GPU_ENABLE_WGP_MODE", "1").strip() not in ("0", "false", "")
    return enabled and len(arch) == len("gfx1100")


def _cards_in_slot(properties: Any) -> list[kfd.Card]:
    slot = _slot(properties)
    return [card for card in kfd.cards(environment.sysfs()) if card.slot == slot]


def _slot(properties: Any) -> str | None:
    if not hasattr(properties, "pci_bus_id"):
        return None
    return kfd.slot_name(properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id)
