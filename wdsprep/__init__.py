"""Images and captions in, WebDataset shards of latents and features out.

Only the names in `__all__` are public. Each is imported on first use, so `import wdsprep` costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wdsprep.changing.api import add, drop
    from wdsprep.dataset.codecs.fixed_range import from_fixed_uint8, to_fixed_uint8
    from wdsprep.encoders.vae.decode import decode_latents
    from wdsprep.errors import UsageError
    from wdsprep.jobs.outcome import Result
    from wdsprep.loader.dataset import Dataset
    from wdsprep.loader.loader import Loader
    from wdsprep.remixing.api import remix
    from wdsprep.run.api import prepare

__version__ = "0.3.0"
__all__ = [
    "Dataset",
    "Loader",
    "Result",
    "UsageError",
    "add",
    "decode_latents",
    "drop",
    "from_fixed_uint8",
    "prepare",
    "remix",
    "to_fixed_uint8",
]

_HOMES = {
    "Dataset": "loader.dataset",
    "Loader": "loader.loader",
    "Result": "jobs.outcome",
    "UsageError": "errors",
    "add": "changing.api",
    "decode_latents": "encoders.vae.decode",
    "drop": "changing.api",
    "from_fixed_uint8": "dataset.codecs.fixed_range",
    "prepare": "run.api",
    "remix": "remixing.api",
    "to_fixed_uint8": "dataset.codecs.fixed_range",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'wdsprep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"wdsprep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
