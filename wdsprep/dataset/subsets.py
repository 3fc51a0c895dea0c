"""Which stored samples meet some conditions, from the indexes alone.

`Condition.accepts` says what a condition means. The usual cases are computed here for a whole shard at once, and every
other value is put to that method.
"""

import copy
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsprep.dataset import arrow
from wdsprep.dataset.conditions import COMPARISONS, CONTAINS, Condition, check_all, parse_condition
from wdsprep.dataset.field_columns import EXACT_IN_A_FLOAT, OBJECT, as_values
from wdsprep.dataset.fields import StoredFields
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.remote.parallel import in_parallel
from wdsprep.dataset.shard_fields import ShardFields
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.errors import Rejected
from wdsprep.text import storable

_PLAIN_NUMBER = r"^-?[0-9]{1,15}(\.[0-9]{1,40})?([eE][-+]?[0-9]{1,2})?$"  # a float holds it as Python reads it
_OF_TEXTS = {">=": "greater_equal", "<=": "less_equal", "==": "equal", "!=": "not_equal", ">": "greater", "<": "less"}
_REQUESTS_AT_ONCE = 16


def _one_by_one(condition: Condition, values: pa.Array) -> np.ndarray:
    """Equal values are asked about once."""
    if values.type == arrow.TEXTS:
        return np.array(list(map(condition.accepts, as_values(values))), bool)
    coded = values.dictionary_encode()
    return np.array(list(map(condition.accepts, as_values(coded.dictionary))), bool)[arrow.numbers(coded.indices)]


def _with_null(condition: Condition, values: pa.Array) -> np.ndarray:
    if values.type == arrow.TEXT:
        is_blank = np.diff(arrow.bounds(values)) == 0
    elif values.type == pa.float64():
        is_blank = np.isnan(arrow.numbers(values))
    elif values.type == arrow.BYTES:
        return _one_by_one(condition, values)
    else:
        is_blank = np.zeros(len(values), bool)
    return is_blank == (condition.operator == "==")


def _with_text(condition: Condition, values: pa.Array, text: str) -> np.ndarray:
    if values.type == arrow.BYTES or storable(text) != text:
        return _one_by_one(condition, values)
    if values.type == arrow.TEXT and condition.operator in COMPARISONS:
        return arrow.numbers(pc.call_function(_OF_TEXTS[condition.operator], [values, arrow.of_texts([text])[0]]))
    if values.type not in (arrow.TEXT, arrow.TEXTS) or condition.operator in COMPARISONS:
        return np.zeros(len(values), bool)
    if values.type == arrow.TEXT:
        is_found = arrow.numbers(pc.match_substring(values, text))
    else:
        found_so_far = np.append(0, arrow.numbers(pc.match_substring(values.values, text)).cumsum())
        is_found = np.diff(found_so_far[arrow.bounds(values)]) > 0
    return is_found == (condition.operator == CONTAINS)


def _with_number(condition: Condition, values: pa.Array, number: int | float) -> np.ndarray:
    if values.type == arrow.TEXTS:
        return np.zeros(len(values), bool)
    if values.type in (arrow.TEXT, arrow.BYTES):
        return _with_numbers_as_text(condition, values, number)
    numbers = arrow.numbers(values)
    if abs(number) >= EXACT_IN_A_FLOAT:  # only then can it matter that NumPy rounds a whole number to a float
        return _one_by_one(condition, values)
    return COMPARISONS[condition.operator](numbers, number) & (numbers == numbers)


def _with_numbers_as_text(condition: Condition, values: pa.Array, number: int | float) -> np.ndarray:
    """As a CSV holds them."""
    if isinstance(number, bool):
        return _one_by_one(condition, values)
    texts, accepted = values.view(arrow.TEXT), np.zeros(len(values), bool)
    is_plain = pc.match_substring_regex(texts, _PLAIN_NUMBER)
    plain = arrow.numbers(is_plain)
    if plain.any():
        accepted[plain] = _with_number(condition, texts.filter(is_plain).cast(pa.float64()), number)
    if not plain.all():
        accepted[~plain] = _one_by_one(condition, values.filter(pc.invert(is_plain)))
    return accepted


def _accepted(condition: Condition, values: pa.Array) -> np.ndarray:
    if values.type == OBJECT:
        return np.full(len(values), condition.accepts({}))
    if condition.value is None:
        return _with_null(condition, values)
    if isinstance(condition.value, str):
        return _with_text(condition, values, condition.value)
    return _with_number(condition, values, condition.value)


def mask_where(shard: ShardReader, where: Sequence[str]) -> np.ndarray:
    """For each row of the shard, whether its sample meets all the conditions."""
    fields, mask = ShardFields(shard), np.ones(shard.record.samples, bool)
    for condition in map(parse_condition, where):
        accepted = np.full(len(mask), condition.accepts(None))
        for rows, values in fields.values(condition.field):
            accepted[rows] = _accepted(condition, values)
        mask &= accepted
    return mask


def masks_where(reader: Reader, where: Sequence[str]) -> list[np.ndarray]:
    """`mask_where` for each shard."""

    def mask_of(number: int) -> np.ndarray:
        return mask_where(reader.new_shard(number, copy.copy(reader.files)), where)

    threads = _REQUESTS_AT_ONCE if reader.files.is_remote else 1
    return in_parallel(mask_of, range(len(reader.shards)), threads, f"choosing samples of {reader.url}")


def why_none(reader: Reader, where: Sequence[str]) -> str:
    """For an error when no sample meets the conditions: why the first one does not."""
    if reader.shards:
        stored = StoredFields(reader.manifest)
        key, members = reader.read(0, 0, [column.name for column in stored.columns])
        try:
            check_all(tuple(where), stored.of(key, {x.member: y for x, y in zip(stored.columns, members, strict=True)}))
        except Rejected as rejected:
            return rejected.detail
    return "the dataset has no such samples"
