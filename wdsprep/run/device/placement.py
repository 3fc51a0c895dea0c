"""Gives each rank its device and its share of the cores, from what all ranks can see.

Launchers differ: under torchrun every rank sees all of a node's cards, and under `srun --gpus-per-task=1` each
sees its own as cuda:0. So the ranks describe their seats, and nothing is taken from LOCAL_RANK.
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
from wdsprep.jobs.ranks.messages import Placement, Seat
from wdsprep.processes import usable_cores
from wdsprep.recipe import Recipe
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


def describe_seat(device: str) -> Seat:
    """What this process can see. `device` is the flag."""
    cards, affinity, shared_memory = [], [], None
    if device == "auto" or device.startswith("cuda"):
        cards = _visible_cards()
    if hasattr(os, "sched_getaffinity"):
        affinity = sorted(os.sched_getaffinity(0))
    if os.path.isdir("/dev/shm"):
        shared_memory = shutil.disk_usage("/dev/shm").free
    return Seat(
        host=socket.gethostname(),
        cards=cards,
        has_mps=torch.backends.mps.is_available(),
        affinity=affinity,
        cores=usable_cores(),
        shared_memory=shared_memory,
    )


def _device(asked: str, seat: Seat, turn: int) -> str:
    """`turn` counts the earlier ranks that see the very same cards."""
    if asked == "auto" and not seat.cards:
        return "mps" if seat.has_mps else "cpu"
    if asked == "mps" and not seat.has_mps:
        raise UsageError("there is no mps device; use --device cpu")
    if asked in ("cpu", "mps"):
        return asked
    index = turn
    if asked.startswith("cuda:"):
        index = int(asked.removeprefix("cuda:"))
    if index >= len(seat.cards):
        fix = "use --device cpu"
        if seat.cards:
            fix = "start one process for each GPU, or name one that all shall share, as in --device cuda:0"
        raise UsageError(f"there is no cuda:{index} on {seat.host}: torch sees {len(seat.cards)} CUDA devices; {fix}")
    return f"cuda:{index}"


def place_ranks(seats: Sequence[Seat], asked: str, warn: Callable[[str], None]) -> list[Placement]:
    """A placement for each seat, in the order of the ranks."""
    on_host = Counter(seat.host for seat in seats)
    on_same_cores = Counter((seat.host, *seat.affinity) for seat in seats)
    turns: Counter[tuple[str, ...]] = Counter()
    ranks_by_card: dict[tuple[str, str], list[int]] = defaultdict(list)
    hosts_met: set[str] = set()
    placements = []
    for rank, seat in enumerate(seats):
        device = _device(asked, seat, turns[seat.host, *seat.cards])
        turns[seat.host, *seat.cards] += 1
        if device.startswith("cuda"):
            ranks_by_card[seat.host, seat.cards[int(device.removeprefix("cuda:"))]].append(rank)
        placements.append(
            Placement(
                device=device,
                cores=max(1, seat.cores // on_same_cores[seat.host, *seat.affinity]),
                ranks_on_host=on_host[seat.host],
                is_first_on_host=seat.host not in hosts_met,
                shared_memory=seat.shared_memory,
            )
        )
        hosts_met.add(seat.host)
    for (host, _), ranks in ranks_by_card.items():
        if len(ranks) > 1:
            warn(f"ranks {ranks[0]} and {ranks[1]} share one GPU on {host}; one process for each GPU is faster")
            break
    return placements


def place_alone(recipe: Recipe, options: Options) -> Placement:
    device = device_for(recipe, options)
    return place_ranks([describe_seat(device)], device, print)[0]
