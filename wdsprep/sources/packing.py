"""Units that carry their own list of samples, compressed, so that a million files stay a few megabytes."""

import base64
import hashlib
import json
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from wdsprep.records import Basis, Unit, Version
from wdsprep.sources.spec import SourceSpec

Row = Callable[[int], Any]  # for sample n, what identifies its content, and then what else is needed to read it


class Piece(NamedTuple):
    """The samples of one unit."""

    numbers: range
    span: tuple[int, int]  # the same, unless samples have come or gone since the unit was planned
    first: str = ""


def even_pieces(count: int, spec: SourceSpec) -> list[Piece]:
    return [Piece(range(*span), span) for span in spec.spans(count)]


def version_of(rows: Sequence[Any]) -> Version:
    digest = hashlib.sha256(json.dumps([content for content, *_ in rows]).encode()).hexdigest()[:16]
    return Version(f"{len(rows)} samples, digest {digest}", Basis.DIGEST)


def packed_units(kind: str, source: str, pieces: Sequence[Piece], row: Row, access: Callable[[str], Any]) -> list[Unit]:
    """`access` makes a unit's access from its packed rows."""
    units = []
    for piece in pieces:
        rows = list(map(row, piece.numbers))
        unit = Unit(kind, source, version_of(rows), piece.span, len(rows), access=access(pack(rows)), first=piece.first)
        units.append(unit)
    return units


def pack(rows: Sequence[Any]) -> str:
    return base64.b64encode(zlib.compress(json.dumps(rows).encode(), 1)).decode()


def unpack(rows: str) -> list[Any]:
    return json.loads(zlib.decompress(base64.b64decode(rows)))
