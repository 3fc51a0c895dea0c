"""A form is one implementation of an encoder's model. All forms of a model compute the same function.

An encoder lists its forms. `run/device/race.py` checks them against fp32 and picks the fastest.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class Form(ABC):
    name: str  # as `--form` takes it and the manifest records it
    automatic_on: tuple[str, ...] = ("cpu", "cuda", "mps")  # where it is considered without being named
    slow_to_build = False  # such a form is only tried for a long job
    needs_no_race = False  # it cannot be slower than the forms after it, so they are tried only if it fails

    def unsuited(self, encoder: Any, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why this form is not made for this model, device and precision. None if it is."""
        return None

    def missing(self, device: torch.device) -> str | None:
        """What this machine lacks to run the form. None if it has all."""
        return None

    @abstractmethod
    def build(self, encoder: Any, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        """The module that the encoder's `encode` is called with."""

    def share(self, net: torch.nn.Module, encoder: Any) -> torch.nn.Module:
        """The module for another encoder of the same model, such as a second view's, with no copy of the weights."""
        return net

    def padded_size(self, encoder: Any, count: int, most: int) -> int:
        """How many samples a call must hold to encode `count` of them, when no call holds more than `most`."""
        return count


class Library(Form):
    """The model as its own library runs it. In fp32, this is the reference for every other form."""

    name = "library"

    def build(self, encoder: Any, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        return encoder.load(device, dtype)


LIBRARY = Library()
