"""Whether a folder holds a dataset, and whether that is complete.

A change keeps the old manifest until it can replace it with the new one. Meanwhile the file `layout.CHANGING` says
that some of the manifest's files may lie aside, and not under their names. jobs/ledger.py writes it, and
plan/completion.py removes it.
"""

from collections.abc import Callable

from wdsprep.dataset import layout

_MANIFEST_FIELDS = (b'"format_version"', b'"shards"', b'"columns"', b'"recipe"')


def holds_a_dataset(read: Callable[[str], bytes | None]) -> bool:
    """An unfinished one counts. Another tool's manifest.json does not."""
    manifest = read(layout.MANIFEST) or b""
    return all(field in manifest for field in _MANIFEST_FIELDS) or read(layout.plan_name(0)) is not None


def is_changing(exists: Callable[[str], bool]) -> bool:
    return exists(layout.CHANGING)


def is_complete(exists: Callable[[str], bool]) -> bool:
    return exists(layout.MANIFEST) and not is_changing(exists)
