"""Gives each rank its device and its share of the cores, from what all ranks can see.

Launchers differ: under torchrun every rank sees all of a node's cards, and under `srun --gpus-per-task=1` each
sees its own as cuda:0. So the ranks say what they can see, and nothing is taken from LOCAL_RANK.
"""

import os
import re
import shutil
import socket
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import torch

from wdsprep.errors import UsageError, describe
from wdsprep.processes import usable_cores
from wdsprep.recipe import Recipe
from wdsprep.run.coordination.messages import Inventory, Placement
from wdsprep.run.options import Options


def _unusable_cards_error(count: int) -> UsageError:
    """NVML sees cards, but CUDA does not start. Nearly always the driver is older than torch's CUDA."""
    cause = "CUDA does not start"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = describe(error)[:200]
        if found := re.search(r"driver.*too old.*found version (\d+)", str(error)):
            major, minor = int(found[1]) // 1000, int(found[1]) % 1000 // 10
            cause = f"the NVIDIA driver goes up to CUDA {major}.{minor}"
    return UsageError(
        f"this machine has {count} GPUs, but torch {torch.__version__} (CUDA {torch.version.cuda}) cannot use them: "
        f"{cause}. Update the driver, or install the torch wheel for the CUDA version that `nvidia-smi` shows "
        "(cu126 for CUDA 12). To run without a GPU, add --device cpu"
    )


def _visible_cards() -> list[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's word on an old driver, which the error below replaces
        count, usable = torch.cuda.device_count(), torch.cuda.is_available()
    if count and not usable:
        raise _unusable_cards_error(count)
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]


def device_for(recipe: Recipe, options: Options) -> str:
    """The flag's value. A job with no model needs no GPU, so it must not fail for the lack of one."""
    if options.device == "auto" and not recipe.encoder_entries():
        return "cpu"
    return options.device


def take_inventory(device: str) -> Inventory:
    """What this process can see. `device` is the flag."""
    cards, affinity, shared_memory = [], [], None
    if device == "auto" or device.startswith("cuda"):
        cards = _visible_cards()
    if hasattr(os, "sched_getaffinity"):
        affinity = sorted(os.sched_getaffinity(0))
    if os.path.isdir("/dev/shm"):
        shared_memory = shutil.disk_usage("/dev/shm").free
    return Inventory(
        host=socket.gethostname(),
        cards=cards,
        has_mps=torch.backends.mps.is_available(),
        affinity=affinity,
        cores=usable_cores(),
        shared_memory=shared_memory,
    )


def _device(asked: str, inventory: Inventory, turn: int) -> str:
    """`turn` counts the earlier ranks that see the very same cards."""
    if asked == "auto" and not inventory.cards:
        return "mps" if inventory.has_mps else "cpu"
    if asked == "mps" and not inventory.has_mps:
        raise UsageError("there is no mps device; use --device cpu")
    if asked in ("cpu", "mps"):
        return asked
    index = turn
    if asked.startswith("cuda:"):
        index = int(asked.removeprefix("cuda:"))
    if index >= len(inventory.cards):
        fix = "use --device cpu"
        if inventory.cards:
            fix = "start one process for each GPU, or name one that all shall share, as in --device cuda:0"
        raise UsageError(
            f"there is no cuda:{index} on {inventory.host}: torch sees {len(inventory.cards)} CUDA devices; {fix}"
        )
    return f"cuda:{index}"


def place_ranks(inventories: Sequence[Inventory], asked: str, warn: Callable[[str], None]) -> list[Placement]:
    """A placement for each inventory, in the order of the ranks."""
    on_host = Counter(inventory.host for inventory in inventories)
    on_same_cores = Counter((inventory.host, *inventory.affinity) for inventory in inventories)
    turns: Counter[tuple[str, ...]] = Counter()
    ranks_by_card: dict[tuple[str, str], list[int]] = defaultdict(list)
    hosts_met: set[str] = set()
    placements = []
    for rank, inventory in enumerate(inventories):
        device = _device(asked, inventory, turns[inventory.host, *inventory.cards])
        turns[inventory.host, *inventory.cards] += 1
        if device.startswith("cuda"):
            ranks_by_card[inventory.host, inventory.cards[int(device.removeprefix("cuda:"))]].append(rank)
        placements.append(
            Placement(
                device=device,
                cores=max(1, inventory.cores // on_same_cores[inventory.host, *inventory.affinity]),
                ranks_on_host=on_host[inventory.host],
                is_first_on_host=inventory.host not in hosts_met,
                shared_memory=inventory.shared_memory,
            )
        )
        hosts_met.add(inventory.host)
    for (host, _), ranks in ranks_by_card.items():
        if len(ranks) > 1:
            warn(f"ranks {ranks[0]} and {ranks[1]} share one GPU on {host}; one process for each GPU is faster")
            break
    return placements


def place_alone(recipe: Recipe, options: Options) -> Placement:
    device = device_for(recipe, options)
    return place_ranks([take_inventory(device)], device, print)[0]
