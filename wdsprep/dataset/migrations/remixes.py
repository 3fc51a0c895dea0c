"""A remix of format 1, which numbered its samples anew.

One that is unfinished, or has lost a shard, goes on by that rule. Its finished shards have such KEYs already, and a
KEY of its input would name another sample there.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from wdsprep.dataset.migrations.places import key_at

_KIND = "remix"  # of a unit that copies samples
_ROW = np.dtype([(name, "<u4") for name in ("shard", "start", "blocks", "checksum", "width", "height")])


def renumbers(kind: str) -> bool:
    return kind == _KIND


def upgraded_rows(piece: bytes, rows_of_shard: Callable[[int], np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Today's rows for a piece of its index. A sample is found by the tar block at which it starts."""
    old = np.frombuffer(piece, _ROW)
    rows = np.empty(len(old), dtype)
    for shard in np.unique(old["shard"]).tolist():
        is_there, known = old["shard"] == shard, rows_of_shard(shard)
        rows[is_there] = known[np.searchsorted(known["start"], old["start"][is_there])]
    return rows


def new_keys(unit: int, positions: range) -> list[str]:
    return [key_at(unit, position) for position in positions]


def upgraded_drop(line: Mapping[str, Any]) -> dict[str, Any]:
    """A line about a dropped sample. Format 1's has the input's KEYs, which now name other samples, so they go."""
    if "picture" in line:
        return dict(line)
    upgraded = {name: value for name, value in line.items() if name != "key"}
    if "kept" in line:
        upgraded["kept"] = {name: value for name, value in line["kept"].items() if name != "key"}
    return upgraded
