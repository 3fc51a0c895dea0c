"""An archive that `split` has cut into parts. None of them can be read alone."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable

from wdsprep.errors import UsageError
from wdsprep.sources.kinds import kind_by_name
from wdsprep.storage import tar
from wdsprep.storage.files import File
from wdsprep.storage.streams.compression import is_compressed

_PART = re.compile(
    r"(.+?\.(?:tar(?:\.(?:gz|bz2|xz|zst))?|tgz|zip))[-._]?(?:part[-._]?)?([a-z]{2,3}|\d+)", re.IGNORECASE
)
_NO_PARTS = ("md5", "sha", "sig", "asc", "txt", "idx", "bak")


def _begins_an_archive(file: File) -> bool:
    head = file.head()
    return is_compressed(head) or head.startswith(b"PK\x03\x04")


def _is_a_whole_tar(file: File) -> bool:
    with file.open() as handle:
        begins = tar.is_header(handle.read(tar.BLOCK))
        handle.seek(max(0, (file.size or 0) - len(tar.END)))
        return begins and handle.read() == tar.END


def refuse_parts(files: Iterable[File]) -> None:
    """Raises UsageError with the command that joins them."""
    parts = defaultdict(list)
    for file in files:
        match = _PART.fullmatch(file.name)
        if match and not kind_by_name(file.name) and match[2] not in _NO_PARTS and not file.is_command:
            parts[match[1]].append(file)
    for whole, found in parts.items():
        found.sort(key=lambda file: (len(file.name), file.name))
        if len(found) < 2 or _begins_an_archive(found[1]) or _is_a_whole_tar(found[0]):
            continue
        cat = shlex.join(["cat", *(file.name for file in found)])
        if not found[0].is_local:
            raise UsageError(f"{found[0].name} is only a part of {whole}; download the parts, and join them with cat")
        if whole.lower().endswith(".zip"):
            raise UsageError(f"{found[0].name} is only a part of a zip; join the parts: {cat} > {shlex.quote(whole)}")
        raise UsageError(
            f"{found[0].name} is only a part of {whole}; give this as the source: {shlex.quote('pipe:' + cat)}"
        )
