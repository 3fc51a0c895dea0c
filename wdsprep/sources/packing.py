"""Units that carry their own list of samples, compressed, so that a million files stay a few megabytes."""

import base64
import hashlib
import json
import zlib
from collections.abc import Callable
from typing import Any

from wdsprep.records import Basis, Unit, Version
from wdsprep.sources.spec import SourceSpec


def packed_units(
    kind: str, source: str, count: int, row: Callable[[int], Any], spec: SourceSpec, access: Callable[[str], Any]
) -> list[Unit]:
    """Cuts `count` samples into units. `access` makes a unit's access from its packed rows.

    `row(n)` is a pair: what identifies sample n's content, and what else is needed to read it.
    """
    units = []
    for start, stop in spec.spans(count):
        rows = [row(number) for number in range(start, stop)]
        digest = hashlib.sha256(json.dumps([content for content, _ in rows]).encode()).hexdigest()[:16]
        packed = base64.b64encode(zlib.compress(json.dumps(rows).encode(), 1)).decode()
        version = Version(f"{stop - start} samples, digest {digest}", Basis.DIGEST)
        units.append(Unit(kind, source, version, (start, stop), stop - start, access=access(packed)))
    return units


def unpack(rows: str) -> list[Any]:
    return json.loads(zlib.decompress(base64.b64decode(rows)))
