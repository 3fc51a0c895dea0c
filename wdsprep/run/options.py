"""How to run `encode`. Nothing here changes what the output means."""

import re
from dataclasses import dataclass

from wdsprep.errors import UsageError

VAE_FORMS = ("triton", "fused", "winograd", "2d", "compiled")
_CHOICES = {
    "precision": ("auto", "fp32", "bf16", "fp16"),
    "form": ("auto", "library", *VAE_FORMS, "lean"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    workers: int | None = None
    threads: int | None = None
    form: str = "auto"
    part: tuple[int, int] | None = None
    accept_damaged: bool = False
    update: bool = False
    missing: str | None = None
    source: tuple[str, ...] = ()
    raw: str | None = None
    wandb: str | None = None
    quiet: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise UsageError(f"--{name} {getattr(self, name)}: choose one of {', '.join(choices)}")
        if self.missing not in (None, "keep", "drop"):
            raise UsageError(f"--missing {self.missing}: choose keep or drop")
        for name in ("batch_size", "workers", "threads"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"--{name.replace('_', '-')} {value}: give a number from 1 up")
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise UsageError(f"--device {self.device}: choose one of auto, cpu, cuda, cuda:N, mps")
        if self.part and not 0 <= self.part[0] < self.part[1]:
            raise UsageError(f"--part {self.part[0]}/{self.part[1]}: I counts from 0 and must be below N")
