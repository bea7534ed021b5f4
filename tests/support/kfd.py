"""Builds the sysfs tree of a host with AMD GPUs. Point TUNER_SYSFS at the result.

sysfs = kfd.build(tmp_path / "sys", [kfd.GFX1100, kfd.GFX1201])
kfd.set_activity(sysfs, 1, busy=97, processes={4242: 2 * kfd.GIB})
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

GIB = 1 << 30
CPU_NODES = 2


@dataclass(frozen=True)
class Gpu:
    arch: str
    units: int  # of each partition
    name: str = ""
    partitions: int = 1
    memory: int = 24 * GIB
    device_id: int = 0x7FFF


GFX90A = Gpu("gfx90a", 104, "AMD Instinct MI210", memory=64 * GIB)
GFX942 = Gpu("gfx942", 304, "AMD Instinct MI300X", memory=192 * GIB)
GFX942_CPX = Gpu("gfx942", 38, "AMD Instinct MI300X", partitions=8, memory=192 * GIB)
GFX1100 = Gpu("gfx1100", 70)
GFX1151 = Gpu("gfx1151", 40, memory=GIB // 2)
GFX1201 = Gpu("gfx1201", 64, memory=32 * GIB)


def build(root, gpus):
    """All GPUs start idle. Building again in the same place is like partitioning anew."""
    root = Path(root)
    generation = root / "class/kfd/kfd/topology/generation_id"
    previous = int(generation.read_text()) if generation.exists() else 0
    for folder in ("class/kfd", "bus/pci"):
        shutil.rmtree(root / folder, ignore_errors=True)
    _write(generation, previous + 1)
    (root / "class/kfd/kfd/proc").mkdir()
    for index in range(-CPU_NODES, 0):
        _write_properties(node(root, index), cpu_cores_count=16, simd_count=0, simd_per_cu=0)
    index = 0
    for card, gpu in enumerate(gpus):
        _write_card(pci(root, card), gpu)
        for partition in range(gpu.partitions):
            _write_node(node(root, index), gpu, index, card, partition)
            index += 1
    return root


def set_activity(root, index, *, busy=0, processes=None, card=None):
    """`busy` is in percent, or None for a card that does not tell; `processes` is bytes by PID.

    `card` counts whole cards, and is needed only if some have partitions.
    """
    processes, folder = processes or {}, pci(root, index if card is None else card)
    for name in ("gpu_busy_percent", "mem_busy_percent"):
        _write(folder / name, "" if busy is None else busy)
    _write(folder / "mem_info_vram_used", sum(processes.values()))
    proc, name = root / "class/kfd/kfd/proc", f"vram_{_gpu_id(index)}"
    for file in proc.glob(f"*/{name}"):
        _write(file, 0)
    for pid, size in processes.items():
        _write(proc / str(pid) / name, size)


def node(root, index):
    return root / "class/kfd/kfd/topology/nodes" / str(CPU_NODES + index)


def pci(root, card):
    return root / "bus/pci/devices" / f"0000:{bus(card):02x}:00.0"


def bus(card):
    """Descending, so that code which sorts by address gets the order wrong."""
    return 0xE3 - 0x10 * card


def uuid(card):
    return f"GPU-{_unique_id(card):016x}"


def _unique_id(card):
    return 0x0A00_0000_0000_0BCD + (card << 48)


def _gpu_id(index):
    return 50000 + index


def _write_card(folder, gpu):
    contents = {
        "product_name": gpu.name,
        "gpu_busy_percent": 0,
        "mem_busy_percent": 0,
        "mem_info_vram_total": gpu.memory,
        "mem_info_vram_used": 0,
        "mem_info_gtt_total": 64 * GIB,
        "mem_info_gtt_used": 0,
        "current_compute_partition": {1: "SPX", 2: "DPX", 4: "QPX"}.get(gpu.partitions, "CPX"),
    }
    for name, content in contents.items():
        _write(folder / name, content)


def _write_node(folder, gpu, index, card, partition):
    """An empty `arch` gives a node of a kernel too old to name it."""
    version, simds = {}, 2 if len(gpu.arch) == len("gfx1100") else 4
    if gpu.arch:
        major, minor, stepping = int(gpu.arch[3:-2]), int(gpu.arch[-2], 16), int(gpu.arch[-1], 16)
        version["gfx_target_version"] = major * 10000 + minor * 100 + stepping
    _write_properties(
        folder,
        cpu_cores_count=0,
        simd_count=gpu.units * simds,
        simd_per_cu=simds,
        wave_front_size=16 * simds,
        **version,
        vendor_id=0x1002,
        device_id=gpu.device_id,
        location_id=bus(card) << 8 | partition,
        domain=0,
        drm_render_minor=128 + index,
        unique_id=_unique_id(card),
    )
    _write(folder / "gpu_id", _gpu_id(index))
    _write_properties(folder / "mem_banks/0", size_in_bytes=gpu.memory // gpu.partitions)


def _write_properties(folder, **facts):
    _write(folder / "properties", "\n".join(f"{name} {value}" for name, value in facts.items()))


def _write(path, content):
    """By renaming, since a daemon under test may be reading."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}")
    partial.write_text(f"{content}\n")
    partial.replace(path)
