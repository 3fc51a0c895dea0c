"""The Python in a dataset card, which reads the dataset with `datasets` alone."""

from wdsprep.dataset.codecs.state_types import is_in_blocks, stored_dtype, stored_shape
from wdsprep.dataset.columns import Column
from wdsprep.export.sides import Sides

_FROM_CODES = '''
def from_codes(codes, ranges):
    """Latents are stored as uint8, with each channel's lowest and highest value."""
    fraction = np.array(codes, "float32") / 255
    low, high = np.array(ranges, "float32").T.reshape(2, -1, *[1] * (fraction.ndim - 1))
    return low * (1 - fraction) + high * fraction

'''
_FROM_BLOCKS = '''
def from_blocks(stored, width):
    """Each vector is stored as int8 codes, followed by the bytes of a float16 scale for each block of 32."""
    scales = stored[..., width:].copy().view("<f2")
    return stored[..., :width] * scales.repeat(32, -1)[..., :width]

'''
_FROM_BFLOAT16 = '''
def from_bfloat16(bits):
    """A bfloat16 is stored as uint16, and is the upper half of a float32."""
    return (bits.astype("uint32") << 16).view("float32")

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
    array = f"np.array({_stored(column)}, {_literal(stored_dtype(column))})"
    rest = stored_shape(column)[1:]
    if rest and column.shape[0] is None and None not in rest:  # an empty list has lost its other axes
        array = f"{array}.reshape(-1, {', '.join(str(int(side or 0)) for side in rest)})"
    if is_in_blocks(column):
        return f"from_blocks({array}, {int(column.shape[-1] or 0)})"
    return f"from_bfloat16({array})" if column.dtype == "bfloat16" else array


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
    helpers += _FROM_BLOCKS if any(map(is_in_blocks, columns)) else ""
    helpers += _FROM_BFLOAT16 if any(column.dtype == "bfloat16" for column in columns) else ""
    return _PROGRAM.format(helpers=helpers, entries="\n".join(entries), split=_literal(sides.parts[0].name))
