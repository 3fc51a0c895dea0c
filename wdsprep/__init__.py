"""Images and captions in, WebDataset shards of latents and features out.

Only the names in `__all__` are public. Each is imported on first use, so `import wdsprep` costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wdsprep.errors import UsageError
    from wdsprep.run.api import prepare
    from wdsprep.run.options import Result

__version__ = "0.1.0"
__all__ = ["Result", "UsageError", "prepare"]

_HOMES = {
    "Result": "run.options",
    "UsageError": "errors",
    "prepare": "run.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'wdsprep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"wdsprep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
