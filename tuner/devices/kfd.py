"""AMD GPUs as the kernel's compute driver lists them. The ROCm runtime reads the same files."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.devices import files

DRIVER = "class/kfd/kfd"

# Kernels older than 5.15 give no gfx_target_version, and know no chip newer than these.
_ARCH_BY_PCI_ID = (
    (range(0x6860, 0x6880), "gfx900"),
    (range(0x66A0, 0x66B0), "gfx906"),
    (range(0x7388, 0x7391), "gfx908"),
    (range(0x7408, 0x7411), "gfx90a"),
    (range(0x73A0, 0x73C0), "gfx1030"),
)


@dataclass(frozen=True)
class Card:
    """An AMD GPU or partition. What its source did not know is empty, 0 or None."""

    address: str  # on the PCI bus; a partition's number stands in the place of the function
    arch: str
    units: int
    name: str = ""
    uuid: str = ""
    node: int | None = None
    render_minor: int | None = None

    @property
    def identity(self) -> str:
        return f"amd-{self.address}"

    @property
    def slot(self) -> str:
        """The address without its function, which the partitions of one card share."""
        return self.address.rpartition(".")[0]


def cards(sysfs: Path) -> list[Card]:
    """In the runtime's order. A container is forbidden to read the nodes it was not given."""
    found = (_card(sysfs, node) for node in files.numbered(sysfs / DRIVER / "topology/nodes"))
    return distinct(card for card in found if card)


def distinct(cards: Iterable[Card]) -> list[Card]:
    """Numbers the partitions of a card, if their source gave them all the same address."""
    by_address: dict[str, Card] = {}
    for card in cards:
        address, function = card.address, 0
        while address in by_address:
            function += 1
            address = f"{card.slot}.{function}"
        by_address[address] = replace(card, address=address)
    return list(by_address.values())


def node_folder(sysfs: Path, node: int | None) -> Path:
    return sysfs / DRIVER / "topology/nodes" / str(node)


def pci_folder(sysfs: Path, card: Card) -> Path:
    """The graphics driver's files. Partitions have none of their own."""
    own = sysfs / "bus/pci/devices" / card.address
    if files.text(own / "mem_info_vram_total"):
        return own
    return own.with_name(f"{card.slot}.0")


def slot_name(domain: int, bus: int, device: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}"


def arch_name(major: int, minor: int, stepping: int) -> str:
    """Empty unless the numbers make a name such as gfx90a."""
    plausible = 6 <= major < 100 and minor < 16 and stepping < 16
    return f"gfx{major}{minor:x}{stepping:x}" if plausible else ""


def _card(sysfs: Path, node: int) -> Card | None:
    facts = files.properties(node_folder(sysfs, node) / "properties")
    if not facts.get("simd_count"):
        return None
    location, per_unit = facts.get("location_id", 0), facts.get("simd_per_cu")
    slot = slot_name(facts.get("domain", 0), location >> 8, location >> 3 & 31)
    return Card(
        address=f"{slot}.{location & 7}",
        arch=_arch(facts),
        units=facts["simd_count"] // per_unit if per_unit else 0,
        name=files.text(sysfs / "bus/pci/devices" / f"{slot}.0" / "product_name"),
        uuid=f"GPU-{facts['unique_id']:016x}" if facts.get("unique_id") else "",
        node=node,
        render_minor=facts.get("drm_render_minor"),
    )


def _arch(facts: dict[str, int]) -> str:
    if version := facts.get("gfx_target_version"):
        return arch_name(version // 10000, version // 100 % 100, version % 100)
    return next((arch for ids, arch in _ARCH_BY_PCI_ID if facts.get("device_id", 0) in ids), "")
