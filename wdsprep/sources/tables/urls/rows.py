"""A list's rows. One pass goes over the whole list, and then a worker can read any slice of it."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field

import numpy as np
import pyarrow
import pyarrow.parquet
import xxhash

from wdsprep.dataset.fields import cell
from wdsprep.dataset.keys import name_of_url
from wdsprep.errors import UsageError
from wdsprep.records import Sample, Unit
from wdsprep.sources import fields
from wdsprep.sources.base import Context
from wdsprep.sources.choosing import choose
from wdsprep.sources.confined import LocalFiles
from wdsprep.sources.names import is_a_videos_url
from wdsprep.sources.packing import pack, unpack
from wdsprep.sources.references import path_of
from wdsprep.sources.tables.table import Row, Table, open_parquet, parquet_rows
from wdsprep.sources.tables.urls.dropping import LISTS, takedowns_of
from wdsprep.storage import Folder
from wdsprep.storage.addresses import fingerprint, without_credentials
from wdsprep.storage.files import File

_BLOCK = 10_000  # rows


@dataclass(frozen=True, slots=True)
class Slice:
    """Where a unit's rows are, and what only the whole list tells about them."""

    file: File  # parquet: the list itself, or a text list's copy
    is_copy: bool
    url: str  # a reference
    repeats: str  # packed: for each row, how many earlier ones have its URL
    addresses: str  # packed: for each row of a copy, its URL if that has credentials, which the copy lacks


@dataclass(frozen=True, slots=True)
class Link:
    """One row."""

    row: str  # its number, which names its files in a download
    address: str  # may hold credentials
    sample: Sample  # holds none in its URL and its metadata, and has no image yet
    is_dropped: bool = False  # so the list's copy has nothing of it


@dataclass
class ListSurvey:
    """`repeats` and `addresses` are those of `Slice`, for the whole list and packed in blocks."""

    count: int = 0
    repeats: list[str] = field(default_factory=list)
    addresses: list[str] = field(default_factory=list)

    def cut(self, spans: Iterable[tuple[int, int]]) -> Iterator[tuple[str, str]]:
        """Both of them for each span, in order."""
        repeats, addresses = (itertools.chain.from_iterable(map(unpack, x)) for x in (self.repeats, self.addresses))
        for start, stop in spans:
            yield (
                pack(list(itertools.islice(repeats, stop - start))),
                pack(list(itertools.islice(addresses, stop - start))),
            )


def _address(row: Row, column: str) -> str:
    return (path_of(column, lambda name: fields.first_text(cell(row, name))) or "").strip()


def _earlier_equals(values: np.ndarray) -> np.ndarray:
    """For each value, how many before it are the same."""
    order = np.argsort(values, kind="stable")
    ordered, counts = values[order], np.empty_like(order)
    counts[order] = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    return counts


def _refuse_videos(urls: list[str]) -> None:
    videos = list(filter(is_a_videos_url, urls))
    if 2 * len(videos) > len(urls):
        raise UsageError(
            f"the list has URLs of videos, such as {videos[0]}, and wdsprep downloads only pictures. Download them "
            "with video2dataset or yt-dlp, and name its tars or the folder, with a video model"
        )


def _survey(rows: Iterator[Row], column: str, keeps_addresses: bool) -> ListSurvey:
    digests, addresses, is_signed = bytearray(), [], False
    while block := [_address(row, column) for row in itertools.islice(rows, _BLOCK)]:
        urls = list(map(without_credentials, block))
        if not digests:
            _refuse_videos(urls)
        digests += b"".join(xxhash.xxh3_64_digest(url.encode("utf-8", "surrogatepass")) for url in urls)
        if keeps_addresses:
            is_signed |= urls != block
            addresses.append(pack(["" if x == url else x for x, url in zip(block, urls, strict=True)]))
    counts = _earlier_equals(np.frombuffer(digests, np.uint64))
    repeats = [pack(counts[start : start + _BLOCK].tolist()) for start in range(0, len(counts), _BLOCK)]
    return ListSurvey(len(counts), repeats, addresses if is_signed else [])


def _copying(rows: Iterator[Row], column: str, source: File, raw: Folder, name: str) -> Iterator[Row]:
    """Passes the rows on, and writes them as JSON into a parquet file. One that was taken down is null there."""

    def as_text(row: Row) -> str:
        is_dropped = takedowns and takedowns.has_row(_address(row, column), row)
        return "null" if is_dropped else without_credentials(json.dumps(row))

    takedowns = takedowns_of(raw)
    temporary = raw.temporary()
    try:
        schema = pyarrow.schema([("row", pyarrow.large_string())])
        with pyarrow.parquet.ParquetWriter(temporary.file, schema, compression="zstd") as writer:
            while block := list(itertools.islice(rows, _BLOCK)):
                writer.write_table(pyarrow.table([list(map(as_text, block))], schema))
                yield from block
        source.check_unchanged()
        temporary.sync()
        raw.publish(temporary, name)
    finally:
        temporary.discard()


def survey_list(
    table: Table, source: File, column: str, tag: str, most: int | None, raw: Folder
) -> tuple[File, ListSurvey]:
    """The parquet file to read slices from, and the survey. `tag` stands for this version of the list.

    The raw folder keeps both for the next run, except a survey that holds credentials.
    """
    stem = f"{LISTS}/{tag}" + (f"-first-{most}" if most else "")
    copy_name, survey_name = f"{stem}.parquet", f"{stem}-{fingerprint(column)}.survey"
    is_text = not table.parquet
    lacks_copy = is_text and not raw.exists(copy_name)
    if not lacks_copy and (stored := raw.read(survey_name)):
        survey = ListSurvey(**json.loads(stored))
    else:
        rows: Iterator[Row] = itertools.islice(table.rows([column] if column in table.columns else None), most)
        survey = _survey(_copying(rows, column, source, raw, copy_name) if lacks_copy else rows, column, is_text)
        source.check_unchanged()
        if not survey.addresses:
            with contextlib.suppress(OSError):  # a raw folder that is only read need not be writable
                raw.write(survey_name, json.dumps(asdict(survey)).encode())
    return File.at(raw.location(copy_name)) if is_text else source, survey


def _rows(part: Slice, start: int, stop: int) -> Iterator[Row | None]:
    with part.file.open() as handle:
        for row in parquet_rows(open_parquet(handle), start, stop, None, _BLOCK):
            yield json.loads(row["row"]) if part.is_copy else row


def read_links(unit: Unit, part: Slice, context: Context) -> list[Link]:
    """Their labels are left for later, since a bad one only costs its own row."""
    start, stop = unit.span or (0, 0)
    repeats, addresses = unpack(part.repeats), unpack(part.addresses)
    without_labels, find = context.with_spec(label=None), LocalFiles([], context).find
    links, in_earlier_units = [], dict[str, int]()
    for position, row in enumerate(_rows(part, start, stop)):
        number = f"{start + position:09d}"
        if row is None:
            links.append(Link(number, "", Sample(key=""), is_dropped=True))
            continue
        listed = _address(row, part.url)
        url = without_credentials(listed)
        sample = Sample(
            key=number if unit.is_keyed_by_place else name_of_url(url),
            url=url,
            meta=without_credentials(fields.as_json(row)),
            fields=row,
            progress=(position + 1) / (stop - start),
            occurrences=in_earlier_units.setdefault(url, repeats[position]),
            numbered=True,
            find=find,
        )
        sample = choose(sample, without_labels, row, finds_views=True)
        links.append(Link(number, (addresses and addresses[position]) or listed, sample))
    return links
