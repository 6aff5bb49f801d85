"""Which part of the machine one of several workers takes."""

import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from warmturn.common.errors import require
from warmturn.cost.cards import bundled_cards
from warmturn.cost.hardware import Hardware, achieved, cpu
from warmturn.worker.model.onednn import has_bfloat16_instructions


@dataclass(frozen=True)
class Placement:
    device: torch.device
    name: str
    hardware: Hardware
    hardware_name: str
    default_dtype: str
    # Workers that share this device's memory, this one included.
    tenants: int


def claim(device_name: str, index: int, count: int) -> Placement:
    """Move this process onto its share. Threads started from here on stay within it."""
    if device_name == "cpu" or (device_name == "auto" and not torch.cuda.is_available()):
        return _claim_cores(index, count)
    cards = torch.cuda.device_count()
    require(cards > 0, f"--device {device_name}: PyTorch finds no GPU: give --device cpu")
    if ":" in device_name:
        card = int(device_name.split(":")[1])
        tenants = count
        require(card < cards, f"--device {device_name}: PyTorch finds only {cards} GPU(s): give a lower number")
    else:
        card = index % cards
        tenants = len(range(card, count, cards))
    torch.cuda.set_device(card)
    dtype = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    name = torch.cuda.get_device_name(card)
    known = bundled_cards()
    spec = next((known[word] for word in name.lower().split() if word in known), known["h100"])
    return Placement(
        device=torch.device("cuda", card),
        name=f"cuda:{card}",
        hardware=achieved(spec),
        hardware_name=name,
        default_dtype=dtype,
        tenants=tenants,
    )


def _claim_cores(index: int, count: int) -> Placement:
    if sys.platform == "linux":
        cores = share_of(_physical_cores(), index, count)
        cpus = sorted(number for core in cores for number in core)
        os.sched_setaffinity(0, cpus)
        threads = min(len(cores), torch.get_num_threads())
        name = "CPU " + ",".join(map(str, cpus))
    else:
        threads = max(1, torch.get_num_threads() // count)
        name = "CPU, not pinned"
    torch.set_num_threads(threads)
    dtype = "bfloat16" if has_bfloat16_instructions() else "float32"
    hardware_name = f"{threads} {platform.machine()} CPU core{'s' if threads > 1 else ''}"
    return Placement(
        device=torch.device("cpu"),
        name=name,
        hardware=cpu(threads, is_recent=dtype == "bfloat16"),
        hardware_name=hardware_name,
        default_dtype=dtype,
        tenants=count,
    )


def share_of(cores: list[list[int]], index: int, count: int) -> list[list[int]]:
    """Equal shares of whole cores. With too few, hardware threads count as cores, and then workers double up."""
    if len(cores) < count:
        cores = [[number] for core in cores for number in core]
    size = max(1, len(cores) // count)
    first = index * size % len(cores)
    return cores[first : first + size]


def _physical_cores() -> list[list[int]]:
    """The CPUs that this process may use, grouped by the core that they are threads of."""
    cores: dict[str, list[int]] = {}
    for number in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(number), []).append(number)
    return list(cores.values())
