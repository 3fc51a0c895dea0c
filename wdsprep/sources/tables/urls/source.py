"""Lists of image URLs. A unit is downloaded once into the raw folder, and read from there."""

import dataclasses
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass

from wdsprep.dataset.fields import cell
from wdsprep.dataset.keys import base_name
from wdsprep.dataset.takedowns import IN_DROP_LIST
from wdsprep.errors import NotDamage, Rejected, missing_extra
from wdsprep.records import MAIN, Sample, SampleFile, Skip, Unit, Version
from wdsprep.sources import fields
from wdsprep.sources.base import Context, Listing, Source
from wdsprep.sources.conventions import CAPTION_NAMES, URL_NAMES
from wdsprep.sources.references import fields_in
from wdsprep.sources.spec import PACING
from wdsprep.sources.tables.table import column_origins, read_table
from wdsprep.sources.tables.urls import reuse
from wdsprep.sources.tables.urls.download import download, load_download
from wdsprep.sources.tables.urls.raw import Download, Picture, PictureReader
from wdsprep.sources.tables.urls.rows import Link, Slice, read_links, survey_list
from wdsprep.storage import Folder, open_folder
from wdsprep.storage.addresses import fingerprint, is_http
from wdsprep.storage.files import File
from wdsprep.text import Decoder


@dataclass(frozen=True, slots=True)
class ListAccess:
    rows: Slice
    label: str | None  # a column
    download_name: str  # changes with all that decides what is downloaded
    series: str  # this and the next are reuse.py's
    index: str


def _settings(context: Context) -> str:
    """Those that decide the bytes of a download."""
    settings = context.spec.download.model_dump_json(exclude=PACING, exclude_defaults=True)
    if context.spec.download.resize_mode:
        settings += str(context.colors.model_dump(include={"color", "background"}, exclude_defaults=True) or "")
    return settings


def _tag(name: str, version: Version, encoding: str | None) -> str:
    """Stands for the rows of one version of a list."""
    tag = fingerprint(f"{name} {version.text}")
    return fingerprint(f"{tag} {encoding}") if encoding else tag


def _what_is_there(raw: Folder, name: str, wanted: list[Link], access: ListAccess, context: Context) -> Download:
    """For a column that is added later. The selection that the rows were downloaded for is no longer known."""
    there = reuse.of_any_selection(raw, name)
    pictures = reuse.find_pictures(wanted, raw, access.index, context.spec.download) | there.pictures
    failures = there.failures
    if not pictures and any(link.row not in failures for link in wanted):
        raise NotDamage(
            f"its images are no longer in {raw.url}, and a URL may give another image today. Say where the downloads "
            "are with --raw"
        )
    return Download(pictures=pictures, failures=failures)


def _ensure_download(unit: Unit, access: ListAccess, links: list[Link], context: Context) -> Download:
    start, stop = unit.span or (0, 0)
    raw, name = open_folder(context.raw), f"{access.download_name}-{start:09d}-{stop:09d}"
    if done := load_download(raw, name, context):  # a download of all rows serves any selection
        return done
    wanted = [link for link in links if not link.is_dropped and context.is_wanted(link.sample)]
    wants_all = len(wanted) == len(links)
    if not context.may_download:
        return _what_is_there(raw, name, wanted, access, context)
    known, of_all_rows = {}, name
    if not wants_all:
        name += "-" + fingerprint(" ".join(link.row for link in wanted), 8)
        if done := load_download(raw, name, context):
            return done
        if context.takedowns or any(link.is_dropped for link in links):  # so the same filter now wants other rows
            known = reuse.of_any_selection(raw, of_all_rows).pictures
    reuse.note_version(raw, access.series, access.download_name)
    return download(wanted, wants_all, raw, name, access.index, known, context)


def _with_image(sample: Sample, picture: Picture, data: bytes, label_column: str | None) -> Sample | Skip:
    try:
        label = fields.as_label(cell(sample.fields, label_column) if label_column else None)
    except Rejected as rejected:
        return Skip(sample.key, rejected.reason, rejected.detail)
    return dataclasses.replace(
        sample, images={MAIN: SampleFile.of(data), **sample.images}, label=label, original_size=picture.original_size
    )


def _without_image(link: Link, done: Download, context: Context) -> Sample | Skip:
    sample = link.sample
    if link.is_dropped:
        return Skip("", IN_DROP_LIST)
    if not context.is_wanted(sample):
        return sample  # the pipeline will skip it, and say why
    if link.row not in done.failures and context.may_download:
        raise NotDamage(f"the download of row {int(link.row)} is lost; delete the raw folder to download it again")
    reason, detail = done.failures.get(link.row, ("download_failed", "it is not in the raw folder"))
    if is_http(sample.url):
        detail += f" ({sample.url})"
    return Skip(sample.key, reason, detail)


class UrlLists(Source[ListAccess]):
    access_type = ListAccess
    is_downloaded = True
    takes_rows = True

    def list_units(self, found: File, context: Context, listing: Listing) -> None:
        if listing.rows == 0:
            return
        spec, raw, decoder = context.spec, open_folder(context.raw), Decoder(context.spec.encoding)
        with found.open() as handle:
            table = read_table(handle, found.name, fields_in([spec.url]) or URL_NAMES, context.limits, decoder)
            url = table.field(spec.url, "--url-col") or table.column(None, URL_NAMES, "--url-col") or ""
            caption = table.field(spec.caption, None if context.is_joined else "--caption-col")
            caption = caption or table.column(None, CAPTION_NAMES)
            label = table.field(spec.label, "--set source.label=COLUMN")
            if importlib.util.find_spec("img2dataset") is None:
                raise missing_extra("a URL list", "img2dataset", "urls")
            tag = _tag(found.name, found.version, spec.encoding)
            file, survey = survey_list(table, found, url, tag, listing.rows, raw)
        if listing.rows:
            listing.rows -= survey.count
        listing.captions |= caption is not None
        listing.labels |= label is not None
        listing.origins |= column_origins(caption, label)

        def download_name(version: Version) -> str:
            return fingerprint(f"{_tag(found.name, version, spec.encoding)} {url} {caption} {_settings(context)}", 8)

        name, series = download_name(found.version), fingerprint(f"{base_name(found.name)} {_settings(context)}")
        for planned in {unit.version for unit in listing.planned.get(found.name, ())} - {found.version}:
            reuse.note_version(raw, series, download_name(planned))
        index, spans = reuse.index_other_versions(raw, series, name), spec.spans(survey.count)
        for (start, stop), notes in zip(spans, survey.cut(spans), strict=True):
            access = ListAccess(Slice(file, not table.parquet, url, *notes), label, name, series, index)
            listing.units.append(Unit("urls", found.name, found.version, (start, stop), stop - start, access=access))

    def file_of(self, access: ListAccess) -> File:
        return access.rows.file

    def fetch(self, unit: Unit, access: ListAccess, context: Context) -> Download:
        return _ensure_download(unit, access, read_links(unit, access.rows, context), context)

    def read(self, unit: Unit, access: ListAccess, context: Context) -> Iterator[Sample | Skip]:
        links = read_links(unit, access.rows, context)
        done = _ensure_download(unit, access, links, context)
        with PictureReader(open_folder(context.raw)) as reader:
            for link in links:
                if not link.is_dropped and (picture := done.pictures.get(link.row)):
                    yield _with_image(link.sample, picture, reader.read(picture), access.label)
                else:
                    yield _without_image(link, done, context)
