"""What the Loader must know of the program around it: its rank, and wrappers that would spoil its batches."""

import inspect
import os
from typing import NamedTuple

import torch

from wdsprep.errors import UsageError
from wdsprep.loader.arguments import whole_number

_ACCELERATE = "accelerate.data_loader"
_LIGHTNING = ("lightning.pytorch.utilities.combined_loader", "pytorch_lightning.utilities.combined_loader")


class Seat(NamedTuple):
    rank: int
    world_size: int


def seat_in_process_group() -> Seat | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Seat(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return None


def _seat_in_environment() -> Seat:
    rank, world_size = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "1")
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise UsageError(
            f"the environment has RANK={rank} and WORLD_SIZE={world_size}, which is no rank of a job; "
            "correct them, or give the Loader rank and world_size"
        )
    return Seat(int(rank), int(world_size))


def find_seat(rank: int | None, world_size: int | None) -> Seat:
    if (rank is None) != (world_size is None):
        raise UsageError("give both rank and world_size, or neither")
    if rank is None:
        return seat_in_process_group() or _seat_in_environment()
    seat = Seat(whole_number("rank", rank, 0), whole_number("world_size", world_size, 1))
    if seat.rank >= seat.world_size:
        raise UsageError(f"rank counts from 0, so it must be below world_size; they are {rank} and {world_size}")
    return seat


def _callers(loader: object) -> tuple[set[str], bool]:
    """The modules on the call stack, and whether a DataLoader there has `loader` as its dataset.

    A wrapper tells its dataset nothing, so only the stack shows who is looping.
    """
    modules, is_wrapped, frame = set(), False, inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        modules.add(module)
        if module.startswith(("torch.utils.data", _ACCELERATE)):
            is_wrapped |= getattr(frame.f_locals.get("self"), "dataset", None) is loader
        frame = frame.f_back
    return modules, is_wrapped


def refuse_second_sharding(loader: object, world_size: int) -> None:
    """Call it in `__iter__`, which accelerate calls on every rank, though it may then read on only one."""
    modules, is_wrapped = _callers(loader)
    if _ACCELERATE in modules and (is_wrapped or world_size > 1):
        raise UsageError(
            "accelerate would share out the Loader's batches a second time, and read past its state; "
            "loop over the Loader itself, with no DataLoader around it, and move each batch to accelerator.device"
        )


def refuse_repeating_wrappers(loader: object) -> None:
    """Call it for the first batch. An error in `__iter__` would be hidden by another one in Lightning's teardown."""
    worker = torch.utils.data.get_worker_info()
    if worker and worker.dataset is loader:
        raise UsageError(
            "each worker of a DataLoader around the Loader would give the same batches; "
            "give that DataLoader num_workers=0, and the Loader workers=N"
        )
    modules, is_wrapped = _callers(loader)
    if is_wrapped and modules.intersection(_LIGHTNING):
        raise UsageError(
            "Lightning cannot tell the epoch to a Loader inside a DataLoader, so a resumed run would repeat the first "
            "epoch; give Lightning the Loader itself"
        )
