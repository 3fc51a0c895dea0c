"""The Python in a dataset card, which reads the dataset with `datasets` alone."""

from wdsprep.dataset.columns import Column
from wdsprep.export.sides import Sides

_FROM_CODES = '''
def from_codes(codes, ranges):
    """Latents are stored as uint8, with each channel's lowest and highest value."""
    fraction = np.array(codes, "float32") / 255
    low, high = np.array(ranges, "float32").T[..., None, None]
    return low * (1 - fraction) + high * fraction

'''
_PROGRAM = """\
import datasets
import numpy as np

{helpers}
def decode(row):
    return {{
        "key": row["__key__"],
{entries}
    }}


path = "USER/NAME"  # this dataset's name on the Hub, or its folder
for row in datasets.load_dataset(path, split={split}, streaming=True):
    sample = decode(row)
"""


def _literal(text: str) -> str:
    """A Python string on one line, with no backtick that could end the card's code block."""
    escaped = text.encode("unicode_escape").decode().replace('"', '\\"').replace("`", "\\x60")
    return f'"{escaped}"'


def _stored(column: Column) -> str:
    return f"row[{_literal(column.member)}]"


def _expression(column: Column, ranges: Column | None) -> str:
    if ranges:
        return f"from_codes({_stored(column)}, {_stored(ranges)})"
    if column.dtype == "image":
        return f"np.array({_stored(column)}).transpose(2, 0, 1)"
    if not column.is_array:
        return _stored(column)
    array = f"np.array({_stored(column)}, {_literal(column.dtype)})"
    rest = column.shape[1:]
    if rest and column.shape[0] is None and None not in rest:  # an empty list has lost its other axes
        return f"{array}.reshape(-1, {', '.join(str(int(side or 0)) for side in rest)})"
    return array


def _entry(column: Column, ranges: Column | None, sides: Sides) -> str:
    value = _expression(column, ranges)
    if sides.may_lack(column):
        value = f"None if {_stored(column)} is None else {value}"
    return f"        {_literal(column.name)}: {value},"


def reading_code(sides: Sides) -> str:
    columns = sides.manifest.columns.values()
    ranges = {column.range_of: column for column in columns if column.range_of}
    entries = [_entry(column, ranges.get(column.name), sides) for column in columns if not column.range_of]
    helpers = _FROM_CODES if ranges else ""
    return _PROGRAM.format(helpers=helpers, entries="\n".join(entries), split=_literal(sides.parts[0].name))
