"""Whether a folder holds a complete dataset.

A change keeps the old manifest until it can replace it with the new one. Meanwhile the file `layout.CHANGING` says
that the shards may no longer be those that the manifest names. jobs/ledger.py writes it, and plan/completion.py
removes it.
"""

from collections.abc import Callable

from wdsprep.dataset import layout


def is_complete(exists: Callable[[str], bool]) -> bool:
    """`exists` takes the name of a file in the dataset's folder."""
    return exists(layout.MANIFEST) and not exists(layout.CHANGING)
