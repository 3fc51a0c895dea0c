"""The digest of what a unit's source gave. It is taken while the unit is read, and kept in the unit's receipt.

It covers names, captions, labels, metadata and files, and leaves out where the source lies and what its times are. A
file that the run never opened, since a filter had dropped its sample, has no bearing on the result and is left out.
"""

import contextlib
import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import xxhash

from wdsprep.errors import Rejected
from wdsprep.records import MAIN, Content, Sample, SampleFile, Skip
from wdsprep.sources.packing import pack, unpack

_PICTURES_TO_REMEMBER = 8


def picture_digest(name: str, xxh3: int) -> str:
    """Of one picture under its name."""
    return xxhash.xxh3_64_hexdigest(ascii(name).encode() + xxh3.to_bytes(16))


class _WatchedVideo(SampleFile):
    """However it is first used, the meter gets the digest of all of it."""

    is_streamed = True

    def __init__(self, file: SampleFile, note: Callable[[], int]) -> None:
        self.name, self._file, self._note = file.name, file, note

    def xxh3(self) -> int:
        return self._note()

    def sha256(self) -> str:
        self._note()
        return self._file.sha256()

    def open(self) -> BinaryIO:
        self._note()
        return self._file.open()

    def read(self) -> bytes:
        self._note()
        return self._file.read()

    def held(self) -> SampleFile:
        return self


class ContentMeter:
    """Watches one reading of a unit. Its files may be opened in any order, and from any thread."""

    def __init__(self) -> None:
        self._total, self._lock = 0, threading.Lock()
        self._opened: list[int] = []  # for each sample, a bit for each of its files
        self._pictures: list[str] = []
        self._reach = 0
        self._found: dict[tuple[int, str], None] = {}

    def _add(self, *parts: object) -> None:
        self._total ^= xxhash.xxh3_128_intdigest(ascii(parts).encode())

    def _note(self, position: int, bit: int, outcome: object) -> bool:
        """False if the file has been opened before."""
        with self._lock:
            if self._opened[position] & bit:
                return False
            self._opened[position] |= bit
            self._add(position, bit, outcome)
            return True

    def _note_digest(self, position: int, bit: int, picture: str | None, xxh3: int) -> None:
        is_first_time = self._note(position, bit, xxh3)
        if is_first_time and picture is not None and len(self._pictures) < _PICTURES_TO_REMEMBER:
            self._pictures.append(picture_digest(picture, xxh3))
            self._reach = position + 1

    def _read(self, position: int, bit: int, picture: str | None, file: SampleFile) -> bytes:
        try:
            data = file.read()
        except Rejected as rejected:
            self._note(position, bit, rejected.reason)
            raise
        self._note_digest(position, bit, picture, xxhash.xxh3_128_intdigest(data))
        return data

    def _hash(self, position: int, bit: int, picture: str | None, file: SampleFile) -> int:
        try:
            xxh3 = file.xxh3()
        except Rejected as rejected:
            self._note(position, bit, rejected.reason)
            raise
        self._note_digest(position, bit, picture, xxh3)
        return xxh3

    def _watched(self, position: int, bit: int, picture: str | None, file: SampleFile) -> SampleFile:
        if file.is_streamed:
            return _WatchedVideo(file, functools.partial(self._hash, position, bit, picture, file))
        return SampleFile(functools.partial(self._read, position, bit, picture, file))

    def _find(self, position: int, sample: Sample, path: str) -> SampleFile | None:
        """The file is read at once, so that the digest covers it whatever becomes of the sample."""
        file = sample.find(path) if sample.find else None
        outcome: object = None
        if file and (position, path) not in self._found:
            with contextlib.suppress(Rejected):
                outcome = (file := file.held()).xxh3()
        with self._lock:
            if (position, path) not in self._found:
                self._found[position, path] = None
                self._add(position, path, outcome)
        return file

    def watch(self, items: Iterable[Sample | Skip]) -> Iterator[Sample | Skip]:
        for position, item in enumerate(items):
            with self._lock:
                self._opened.append(0)
                self._add(position, *_without_files(item))
            if isinstance(item, Sample):
                images = {
                    name: self._watched(position, 1 << number, item.key if name == MAIN else None, file)
                    for number, (name, file) in enumerate(item.images.items())
                }
                find = item.find and functools.partial(self._find, position, item)
                item = item.replace(images=images, find=find)
            yield item

    def result(self) -> Content:
        found = pack(list(self._found)) if self._found else ""
        return Content(f"{self._total:032x}", pack(self._opened), tuple(self._pictures), self._reach, found)


def _without_files(item: Sample | Skip) -> tuple[object, ...]:
    if isinstance(item, Skip):
        return item.key, item.reason
    texts = list(item.captions), dict(item.texts), item.label, item.url, item.meta
    return item.key, item.occurrences, item.repeats, list(item.images), *texts


def has_content(items: Iterable[Sample | Skip], content: Content, is_cut_short: bool) -> bool:
    """Whether a new reading gives what an earlier one gave. If that was cut short, the rest does not matter."""
    meter, opened = ContentMeter(), unpack(content.opened)
    watched = meter.watch(itertools.islice(items, len(opened) + (not is_cut_short)))
    paths = defaultdict(list)
    for position, path in unpack(content.found) if content.found else ():
        paths[position].append(path)
    for position, (item, bits) in enumerate(zip(watched, itertools.chain(opened, [0]), strict=False)):
        for path in paths[position]:
            if isinstance(item, Sample) and item.find:
                item.find(path)
        for number, file in enumerate(item.images.values() if isinstance(item, Sample) else ()):
            if bits >> number & 1:
                try:
                    file.xxh3()
                except Rejected:  # which the meter has noted
                    continue
    return meter.result().digest == content.digest
