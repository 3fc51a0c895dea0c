"""From what the user typed to files, each with its kind."""

import os
from collections.abc import Callable, Iterator, Sequence

from wdsprep.errors import UsageError
from wdsprep.sources import patterns
from wdsprep.sources.spec import Context
from wdsprep.storage.files import File

TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tzst")


def _local(source: str, context: Context) -> Iterator[tuple[str, File]]:
    for path in patterns.expand_local(source, context.limits):
        if not os.path.isdir(path):
            if not patterns.is_own_output(path, context.out):
                yield "tar", File.local(path)
            continue
        names = sorted(patterns.walk(path, context.out))
        tars = [name for name in names if name.lower().endswith(TAR_SUFFIXES)]
        if not tars:
            raise UsageError(f"{path} holds no tars; found {patterns.summarize(names)}")
        yield from (("tar", File.local(os.path.join(path, name))) for name in tars)


def locate(sources: Sequence[str], context: Context, warn: Callable[[str], None]) -> list[tuple[str, File]]:
    found: dict[str, tuple[str, File]] = {}
    repeated = []
    for source in sources:
        for kind, file in _local(source, context):
            key = os.path.realpath(file.location)
            if key in found:
                repeated.append(file.name)
            found.setdefault(key, (kind, file))
    if repeated:
        more = f" (and {len(repeated) - 1} more)" if len(repeated) > 1 else ""
        warn(f"{repeated[0]}{more} is named twice and is read once")
    return list(found.values())
