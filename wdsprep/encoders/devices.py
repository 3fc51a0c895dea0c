"""Every way in which a job decides differently on a GPU than on a CPU.

All other code asks this table. So a test can put the GPU's row in the CPU's place, and rehearse a GPU's job with real
values. That leaves out only CUDA's own calls, such as streams and pinned memory.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceKind:
    name: str  # as a form's `automatic_on` lists it
    half_precisions: tuple[str, ...]  # the first choice comes first; not every device of the kind has bf16
    # The model is so slow that the workers are few and use the exact resize, and that trying a form takes minutes.
    is_slow: bool
    # Batches are as large as keeps it busy, each is one call, and the check repeats its samples to that size.
    needs_large_batches: bool
    # It works through a queue, so looking at a tensor's values means waiting for all that is queued.
    queues_work: bool
    # One more call of a text encoder takes about as long as this many more tokens in a call.
    call_tokens: int


_CUDA = DeviceKind(
    name="cuda",
    half_precisions=("fp16", "bf16"),
    is_slow=False,
    needs_large_batches=True,
    queues_work=True,
    call_tokens=512,
)
KINDS = {
    "cpu": DeviceKind(
        name="cpu",
        half_precisions=("bf16",),
        is_slow=True,
        needs_large_batches=False,
        queues_work=False,
        call_tokens=64,
    ),
    "cuda": _CUDA,
    "mps": dataclasses.replace(_CUDA, name="mps", half_precisions=("fp16",)),
}


def kind_of(device: torch.device) -> DeviceKind:
    return KINDS[device.type]
