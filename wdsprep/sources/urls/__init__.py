"""Lists of image URLs. A unit is downloaded once into the raw folder, as a tar, and read from there."""

import contextlib
import dataclasses
import importlib.util
import itertools
import json
from collections.abc import Iterator

import pyarrow
import pyarrow.parquet

from wdsprep.errors import NotDamage, Rejected, missing_extra
from wdsprep.format import layout
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources import VOID, fields, read_unit
from wdsprep.sources.spec import PACING, Context, Listing
from wdsprep.sources.tables import Table, open_parquet, parquet_rows, read_table
from wdsprep.sources.urls.download import Download, download, load_download
from wdsprep.storage import Folder, open_folder
from wdsprep.storage.addresses import fingerprint, is_http
from wdsprep.storage.files import File


def _as_parquet(table: Table, tag: str, most: int | None, raw: Folder) -> File:
    """A text table's rows as JSON in a parquet file, from which a worker can read any slice."""
    name = f"{layout.STATE}/lists/{tag}{f'-first-{most}' if most else ''}.parquet"
    if not raw.exists(name):
        rows, temporary = itertools.islice(table.rows(), most), raw.temporary()
        try:
            schema = pyarrow.schema([("row", pyarrow.large_string())])
            with pyarrow.parquet.ParquetWriter(temporary.file, schema, compression="zstd") as writer:
                while group := [json.dumps(row) for row in itertools.islice(rows, 10_000)]:
                    writer.write_table(pyarrow.table([group], schema))
            temporary.sync()
            raw.publish(temporary, name)
        finally:
            temporary.discard()
    return File.at(raw.location(name))


def _url_column(table: Table, chosen: str | None) -> str:
    return table.column(chosen, fields.URL_NAMES, "--url-col") or ""


def add_units(file: File, context: Context, listing: Listing) -> None:
    spec = context.spec
    if listing.rows == 0:
        return
    with file.open() as handle:
        table = read_table(handle, file.name, [spec.url] if spec.url else fields.URL_NAMES, context.limits)
        url = _url_column(table, spec.url)
        caption = table.field(spec.caption, "--caption-col") or table.column(None, fields.CAPTION_NAMES)
        label = table.field(spec.label, "--set source.label=COLUMN")
        if importlib.util.find_spec("img2dataset") is None:
            raise missing_extra("a URL list", "img2dataset", "urls")
        tag = fingerprint(f"{file.name} {file.identity}")
        rows = file if table.parquet else _as_parquet(table, tag, listing.rows, open_folder(context.raw))
    with rows.open() as handle:
        count = min(open_parquet(handle).metadata.num_rows, listing.rows or 2**62)
    settings = spec.download.model_dump_json(exclude=PACING, exclude_defaults=True)
    access = {
        "file": rows.as_json(),
        "as_json": not table.parquet,
        "url": url,
        "caption": caption,
        "label": label,
        "name": fingerprint(f"{tag} {url} {caption} {settings}", 8),
    }
    listing.captions |= caption is not None
    listing.labels |= label is not None
    listing.rows = listing.rows and listing.rows - count
    listing.units += [Unit("urls", file.name, file.identity, s, s[1] - s[0], access=access) for s in spec.spans(count)]


def _listed(unit: Unit) -> list[Sample]:
    """The unit's rows, as samples that have no image yet."""
    access, (start, stop) = unit.access or {}, unit.span or (0, 0)
    samples = []
    with File(**access["file"]).open() as handle:
        for number, row in enumerate(parquet_rows(open_parquet(handle), start, stop, None, 10_000), start):
            row = json.loads(row["row"]) if access["as_json"] else row
            url = (fields.first_text(row, access["url"], ()) or "").strip()
            caption = fields.first_text(row, access["caption"], fields.CAPTION_NAMES)
            caption = caption or "" if access["caption"] else caption
            progress = (number + 1 - start) / (stop - start)
            key, meta = f"{number:09d}", fields.as_json(row)
            samples.append(Sample(key, bytes, caption, None, url, meta, row, progress, numbered=True))
    return samples


def _ensure(unit: Unit, samples: list[Sample], context: Context) -> Download:
    start, stop = unit.span or (0, 0)
    raw, name = open_folder(context.raw), f"{(unit.access or {})['name']}-{start:09d}-{stop:09d}"
    wanted = [sample for sample in samples if not context.wanted or context.wanted(sample)]
    if len(wanted) < len(samples):  # a download of all rows serves any selection, but not the other way round
        if whole := load_download(raw, name, context):
            return whole
        name += "-" + fingerprint(" ".join(sample.key for sample in wanted), 8)
    return load_download(raw, name, context) or download(wanted, len(wanted) == len(samples), raw, name, context)


def fetch(unit: Unit, context: Context) -> Download:
    return _ensure(unit, _listed(unit), context)


def _completed(sample: Sample, stored: Sample, column: str | None) -> Sample | Skip:
    try:
        label = fields.as_label(fields.lookup(sample.fields, column) if column else None)
    except Rejected as rejected:
        return Skip(sample.key, rejected.reason, rejected.detail)
    return dataclasses.replace(sample, image=stored.image, label=label)


def read(unit: Unit, context: Context) -> Iterator[Sample | Skip]:
    samples = _listed(unit)
    done = _ensure(unit, samples, context)
    plain = dataclasses.replace(context, spec=type(context.spec)(), accept_damaged=False)
    access = File.at(done.tar).as_json() if done.tar else None
    stored = read_unit(Unit("tar" if done.tar else VOID, unit.source, "", access=access), plain)
    with contextlib.closing(stored):
        image = next(stored, None)
        for sample in samples:  # both are in the order of the rows
            if image and image.key == sample.key:
                yield image if isinstance(image, Skip) else _completed(sample, image, (unit.access or {})["label"])
                image = next(stored, None)
            elif context.wanted and not context.wanted(sample):
                yield sample  # the pipeline will skip it, and say why
            elif failure := done.failures.get(sample.key):
                yield Skip(
                    sample.key, failure[0], f"{failure[1]} ({sample.url})" if is_http(sample.url) else failure[1]
                )
            else:
                raise NotDamage(f"{done.tar} lacks row {sample.key}; delete it to download it again")
