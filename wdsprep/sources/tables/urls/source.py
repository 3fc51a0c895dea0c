"""Lists of image URLs. A unit is downloaded once into the raw folder, as a tar, and read from there."""

import contextlib
import dataclasses
import importlib.util
import itertools
import json
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import pyarrow
import pyarrow.parquet

from wdsprep.dataset import layout
from wdsprep.errors import NotDamage, Rejected, missing_extra
from wdsprep.records import Sample, Skip, Unit, as_captions
from wdsprep.sources import fields
from wdsprep.sources.base import Context, Damage, Listing, Source
from wdsprep.sources.remarks import warn_of_doubts
from wdsprep.sources.spec import PACING, SourceSpec
from wdsprep.sources.tables.table import Table, column_origins, open_parquet, parquet_rows, read_table
from wdsprep.sources.tables.urls.download import ORIGINAL_SIZE, Download, download, load_download
from wdsprep.sources.tars.source import Tars
from wdsprep.storage import Folder, open_folder
from wdsprep.storage.addresses import fingerprint, is_http
from wdsprep.storage.files import File
from wdsprep.text import Decoder


def _as_parquet(table: Table, source: File, tag: str, most: int | None, raw: Folder) -> File:
    """A text table's rows as JSON in a parquet file, from which a worker can read any slice."""
    if most:
        tag = f"{tag}-first-{most}"
    name = f"{layout.STATE}/lists/{tag}.parquet"
    if not raw.exists(name):
        rows, temporary = itertools.islice(table.rows(), most), raw.temporary()
        try:
            schema = pyarrow.schema([("row", pyarrow.large_string())])
            with pyarrow.parquet.ParquetWriter(temporary.file, schema, compression="zstd") as writer:
                while group := [json.dumps(row) for row in itertools.islice(rows, 10_000)]:
                    writer.write_table(pyarrow.table([group], schema))
            source.check_unchanged()
            temporary.sync()
            raw.publish(temporary, name)
        finally:
            temporary.discard()
    return File.at(raw.location(name))


@dataclass(frozen=True, slots=True)
class ListAccess:
    rows: File  # parquet: the list itself, or what `_as_parquet` made of it
    rows_are_json: bool
    url: str  # this and the next two are columns
    caption: str | None
    label: str | None
    download_name: str  # changes with all that decides what is downloaded


def _listed(unit: Unit, access: ListAccess) -> list[Sample]:
    """The unit's rows, as samples that have no image yet."""
    start, stop = unit.span or (0, 0)
    samples = []
    with access.rows.open() as handle:
        for number, row in enumerate(parquet_rows(open_parquet(handle), start, stop, None, 10_000), start):
            if access.rows_are_json:
                row = json.loads(row["row"])
            caption = fields.first_text(row, access.caption, fields.CAPTION_NAMES)
            if access.caption:
                caption = caption or ""
            sample = Sample(
                key=f"{number:09d}",
                captions=as_captions(caption),
                url=(fields.first_text(row, access.url, ()) or "").strip(),
                meta=fields.as_json(row),
                fields=row,
                progress=(number + 1 - start) / (stop - start),
                numbered=True,
            )
            samples.append(sample)
    return samples


def _earlier_download(raw: Folder, name: str, wanted: list[Sample], context: Context) -> Download:
    """For a column that is added later. The selection that the rows were downloaded for is no longer known."""
    names = [other.removesuffix(".json") for other in raw.names() if other.startswith(name) and other.endswith(".json")]
    downloads = [done for other in names if (done := load_download(raw, other, context))]
    if downloads:
        return max(downloads, key=lambda done: done.images)
    if wanted:
        raise NotDamage(
            f"its images are no longer in {raw.url}, and a URL may give another image today. Say where the downloads "
            "are with --raw"
        )
    return Download(None, 0, {})


def _ensure_download(unit: Unit, access: ListAccess, samples: list[Sample], context: Context) -> Download:
    start, stop = unit.span or (0, 0)
    raw, name = open_folder(context.raw), f"{access.download_name}-{start:09d}-{stop:09d}"
    wanted = list(filter(context.is_wanted, samples))
    wants_all = len(wanted) == len(samples)
    done = load_download(raw, name, context)  # a download of all rows serves any selection
    if not done and not context.may_download:
        return _earlier_download(raw, name, wanted, context)
    if not done and not wants_all:
        name += "-" + fingerprint(" ".join(sample.key for sample in wanted), 8)
        done = load_download(raw, name, context)
    return done or download(wanted, wants_all, raw, name, context)


def _downloaded(done: Download, source: str, context: Context) -> Generator[Sample | Skip, None, None]:
    if done.tar:
        plain = dataclasses.replace(context, spec=SourceSpec(), damage=Damage.REFUSED, view_files=())
        yield from Tars().read(Unit("tar", source), File.at(done.tar), plain)


def _with_image(sample: Sample, downloaded: Sample | Skip, label_column: str | None) -> Sample | Skip:
    if isinstance(downloaded, Skip):
        return downloaded
    try:
        label = fields.as_label(fields.lookup(sample.fields, label_column) if label_column else None)
    except Rejected as rejected:
        return Skip(sample.key, rejected.reason, rejected.detail)
    size = downloaded.fields.get(ORIGINAL_SIZE)
    return dataclasses.replace(sample, images=downloaded.images, label=label, original_size=size and tuple(size))


def _without_image(sample: Sample, done: Download, context: Context) -> Sample | Skip:
    if not context.is_wanted(sample):
        return sample  # the pipeline will skip it, and say why
    if sample.key not in done.failures:
        raise NotDamage(f"{done.tar} lacks row {sample.key}; delete it to download it again")
    reason, detail = done.failures[sample.key]
    if is_http(sample.url):
        detail += f" ({sample.url})"
    return Skip(sample.key, reason, detail)


class UrlLists(Source[ListAccess]):
    access_type = ListAccess
    is_downloaded = True
    takes_rows = True

    def list_units(self, found: File, context: Context, listing: Listing) -> None:
        spec, tag = context.spec, fingerprint(f"{found.name} {found.version.text}")
        if listing.rows == 0:
            return
        decoder = Decoder(spec.encoding)
        if spec.encoding:
            tag = fingerprint(f"{tag} {spec.encoding}")
        with found.open() as handle:
            keys = [spec.url] if spec.url else fields.URL_NAMES
            table = read_table(handle, found.name, keys, context.limits, decoder)
            url = table.column(spec.url, fields.URL_NAMES, "--url-col") or ""
            caption = table.field(spec.caption, "--caption-col") or table.column(None, fields.CAPTION_NAMES)
            label = table.field(spec.label, "--set source.label=COLUMN")
            if importlib.util.find_spec("img2dataset") is None:
                raise missing_extra("a URL list", "img2dataset", "urls")
            rows = found
            if not table.parquet:
                rows = _as_parquet(table, found, tag, listing.rows, open_folder(context.raw))
        warn_of_doubts(decoder, found.name, listing.warn)
        with rows.open() as handle:
            count = open_parquet(handle).metadata.num_rows
        if listing.rows:
            count = min(count, listing.rows)
            listing.rows -= count
        settings = spec.download.model_dump_json(exclude=PACING, exclude_defaults=True)
        if spec.download.resize_mode:
            colors = context.colors.model_dump(include={"color", "background"}, exclude_defaults=True)
            settings += str(colors or "")
        download_name = fingerprint(f"{tag} {url} {caption} {settings}", 8)
        access = ListAccess(rows, not table.parquet, url, caption, label, download_name)
        listing.captions |= caption is not None
        listing.labels |= label is not None
        listing.origins |= column_origins(caption, label)
        for start, stop in spec.spans(count):
            listing.units.append(Unit("urls", found.name, found.version, (start, stop), stop - start, access=access))

    def file_of(self, access: ListAccess) -> File:
        return access.rows

    def fetch(self, unit: Unit, access: ListAccess, context: Context) -> Download:
        return _ensure_download(unit, access, _listed(unit, access), context)

    def read(self, unit: Unit, access: ListAccess, context: Context) -> Iterator[Sample | Skip]:
        samples = _listed(unit, access)
        done = _ensure_download(unit, access, samples, context)
        with contextlib.closing(_downloaded(done, unit.source, context)) as images:
            image = next(images, None)
            for sample in samples:  # both are in the order of the rows
                if image and image.key == sample.key:
                    yield _with_image(sample, image, access.label)
                    image = next(images, None)
                else:
                    yield _without_image(sample, done, context)
