"""`wdsprep recipes`."""

import math
import re
from typing import Annotated

from typer import Argument

from wdsprep.errors import UsageError
from wdsprep.text import human_bytes

# A built-in recipe's header lists its arrays, because the models' configs may be gated or out of reach.
_ARRAY = re.compile(r"^#   (\w+) +([a-z]+(\d+)) +([\dx]+)$", re.MULTILINE)


def declared_arrays(text: str) -> dict[str, tuple[str, tuple[int, ...], int]]:
    """By column: dtype, shape and bytes."""
    shapes = [
        (name, dtype, tuple(map(int, shape.split("x"))), bits) for name, dtype, bits, shape in _ARRAY.findall(text)
    ]
    return {name: (dtype, shape, math.prod(shape) * int(bits) // 8) for name, dtype, shape, bits in shapes}


def recipes(name: Annotated[str | None, Argument(metavar="[NAME]", help="Print this one as YAML.")] = None) -> None:
    """List the built-in recipes, or print one to start your own from."""
    from wdsprep.recipe.loading import BUILT_IN

    if name and name not in BUILT_IN:
        raise UsageError(f"no built-in recipe {name}; there are {', '.join(BUILT_IN)}")
    for key in [name] if name else BUILT_IN:
        text = BUILT_IN[key].read_text("utf-8")
        size = human_bytes(sum(size for *_, size in declared_arrays(text).values()))
        about = text.partition("\n")[0].removeprefix("# ")
        if name:
            print(f"{text}# {size} of arrays a sample")
        else:
            print(f"{key:<14}{size:>9} a sample   {about}")
