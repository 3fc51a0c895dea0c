"""SQLite files in an output folder, which are written once and then read by all workers."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from wdsprep.storage.output.folder import Folder

_open = threading.local()


def build_database(
    folder: Folder, name: str, schema: str, rows: Iterable[Sequence[Any]], indexes: Sequence[str]
) -> None:
    """Unless it is there already. `schema` makes the table `rows`. SQLite sorts on disk, so memory does not grow."""
    if folder.exists(name):
        return
    temporary = folder.temporary()
    try:
        with contextlib.closing(sqlite3.connect(f"{temporary.path.as_uri()}?nolock=1", uri=True)) as database:
            database.executescript(
                f"PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA cache_size=-131072; {schema}"
            )
            places = ", ".join("?" for _ in database.execute("PRAGMA table_info(rows)"))
            database.executemany(f"INSERT INTO rows VALUES ({places})", rows)
            for statement in indexes:
                database.execute(statement)
            database.commit()
        temporary.sync()
        folder.publish(temporary, name)
    except sqlite3.Error as error:
        raise OSError(f"cannot build an index ({error}); it needs room in {folder.spool} and TMPDIR") from None
    finally:
        temporary.discard()


def query(path: Path, statement: str, *values: Any) -> list[Any]:
    """Each process and thread keeps a connection of its own to each file."""
    if getattr(_open, "process", None) != os.getpid():
        _open.process, _open.databases = os.getpid(), {}
    if path not in _open.databases:
        _open.databases[path] = sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)
    return _open.databases[path].execute(statement, values).fetchall()
