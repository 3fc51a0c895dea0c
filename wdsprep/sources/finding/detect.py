"""Tells what kind of source a file or a folder is."""

import contextlib
import io
from collections.abc import Collection
from pathlib import PurePath

from wdsprep.errors import SourceError, UsageError
from wdsprep.sources.base import Context, Tree
from wdsprep.sources.conventions import CONTROL, MAP, MASK, PLAIN, TARGET, URL_NAMES, role_of
from wdsprep.sources.finding import patterns
from wdsprep.sources.finding.parts import refuse_parts
from wdsprep.sources.kinds import KINDS, SHARDS, kind_by_name, without_archive_suffix
from wdsprep.sources.names import has_video_suffix, is_a_videos_url, is_image, is_media
from wdsprep.sources.references import fields_in
from wdsprep.sources.splits import choose_split, splits_of_files
from wdsprep.sources.tables.coco_format import is_coco
from wdsprep.sources.tables.table import open_parquet, read_table
from wdsprep.sources.unread_videos import only_videos, refuse_unexpected, why_unread
from wdsprep.storage import tar
from wdsprep.storage.addresses import is_url, scrub
from wdsprep.storage.files import File
from wdsprep.storage.streams.compression import Decompressed
from wdsprep.text import Decoder, glimpse, unfenced

_MOST_PARTS = 1000
_MOST_TABLES = 8


def list_entries(text: str) -> list[str]:
    """The lines of a list of shards or URLs, without quotes, blanks and comments."""
    lines = (line.strip().strip("\"'") for line in text.splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _is_archive(kind: str | None) -> bool:
    return bool(kind and KINDS[kind].plural)


def _kind_of_text(text: str) -> str:
    if text.startswith("{"):
        return "coco" if is_coco(text.encode()) else "urls"
    first = next(iter(list_entries(text)), "")
    if first.startswith("pipe:") or _is_archive(kind_by_name(scrub(first).rstrip("}"))):
        return SHARDS
    return "urls"


def kind_of_file(file: File, context: Context) -> str:
    """By its name if that tells, and else by its first bytes."""
    if file.is_command:
        return "tar"
    if kind := kind_by_name(file.name):
        return kind
    with file.open() as handle:
        head = io.BufferedReader(Decompressed(handle, context.limits)).read(2**14)
    if tar.is_header(head):
        return "tar"
    for kind, entry in KINDS.items():
        if entry.first_bytes and head.startswith(entry.first_bytes):
            return kind
    if is_media(file.name, videos=True):
        what = "image" if is_image(file.name) else "video"
        raise UsageError(f"{file.name} is a single {what}; name the folder that holds it")
    text = unfenced(glimpse(head)).lstrip()
    if not text:
        raise UsageError(f"{file.name} is empty")
    if "\0" in text:
        raise UsageError(f"{file.name} is no tar, zip, parquet, table or list; if it is, say which with --kind")
    return _kind_of_text(text)


def has_pictures(names: Collection[str], context: Context) -> bool:
    pattern = context.pattern(context.spec.image)
    return any(map(context.is_media, names)) or bool(pattern and any(map(pattern.stem, names)))


def refuse_only_videos(names: Collection[str], source: str, context: Context) -> None:
    """For a folder or a zip that has no pictures."""
    refuse_unexpected(names, context)
    if not context.video and any(map(has_video_suffix, names)):
        raise only_videos(source)


def _holds_only_text(file: File) -> bool:
    """Of a parquet file, which then may name the pictures around it."""
    try:
        with file.open() as handle:
            return "binary" not in str(open_parquet(handle).schema_arrow.types)
    except SourceError:
        return False


def _archive_kinds(tree: Tree, by_kind: dict[str, list[str]], has_images: bool) -> list[str]:
    """The kinds of archive that hold samples. img2dataset's parquet files and a metadata table only describe others."""
    tar_stems = {name.rpartition(".tar")[0] for name in by_kind["tar"]}

    def only_describes(name: str) -> bool:
        is_metadata = PurePath(name).stem.lower() == "metadata" and (has_images or bool(tar_stems))
        is_a_table = has_images and len(by_kind["parquet"]) <= _MOST_TABLES and _holds_only_text(tree.file(name))
        return is_metadata or name.rpartition(".")[0] in described or is_a_table

    described = tar_stems | set(by_kind["folder"])
    holding = by_kind | {"parquet": [name for name in by_kind["parquet"] if not only_describes(name)]}
    if has_images or any(holding[kind] for kind in ("tar", "parquet", "zip")):  # then Arrow files are their cache
        holding["arrow"] = []
    return [kind for kind, names in holding.items() if names and _is_archive(kind)]


def _choose_kind(tree: Tree, by_kind: dict[str, list[str]], has_images: bool, context: Context) -> str:
    choices = _archive_kinds(tree, by_kind, has_images)
    if has_images:
        choices.append("folder")
    if len(choices) > 1:
        what = " and ".join(
            KINDS[kind].plural or ("loose videos or images" if context.video else "loose images") for kind in choices
        )
        raise UsageError(f"{tree.name} holds {what}; choose with {' or '.join(f'--kind {x}' for x in choices)}")
    return next(iter(choices), "urls")


def _refuse_archives_of_companions(names: Collection[str], source: str, context: Context) -> None:
    roles = {role_of(without_archive_suffix(name.rpartition("/")[2])): name for name in names}
    serving = next((roles[role] for role in (CONTROL, MAP, MASK) if role in roles), None)
    if serving and roles.keys() & {TARGET, PLAIN} and context.asks and context.spec.samples == "rows":
        raise UsageError(
            f"in {source}, the pictures of {serving} seem to belong to those of another archive. Unpack them into one "
            "folder, or name only the archives of samples. If all are samples, add --set source.samples=pictures"
        )


def _lists_urls_of_pictures(file: File, context: Context) -> bool:
    names = fields_in([context.spec.url]) or URL_NAMES
    with contextlib.suppress(UsageError, SourceError), file.open() as handle:
        table = read_table(handle, file.name, names, context.limits, Decoder(context.spec.encoding))
        if column := table.column(None, names):
            url = str(next(table.rows([column]), {}).get(column))
            return is_url(url) and not is_a_videos_url(url)
    return False


def _may_hold_pictures(tree: Tree, kind: str, names: list[str], context: Context) -> bool:
    """Of the archives or tables that a folder stands for. A table that lies beside videos may only describe those."""
    if context.spec.kind or (_is_archive(kind) and kind != "parquet"):
        return kind != "folder"
    files = list(map(tree.file, names[:_MOST_TABLES]))
    has_bytes = kind == "parquet" and not all(map(_holds_only_text, files))
    return has_bytes or any(_lists_urls_of_pictures(file, context) for file in files)


def contents_of(tree: Tree, context: Context) -> tuple[str, list[File | Tree]]:
    """A folder is one source if it holds images, and else stands for its archives or tables."""
    has_images, suffixes = has_pictures(tree.files, context), tuple(x for kind in KINDS.values() for x in kind.suffixes)
    others = sorted(name for name in tree.files if name.lower().endswith(suffixes))
    by_kind = {kind: [name for name in others if name.lower().endswith(KINDS[kind].suffixes)] for kind in KINDS}
    by_kind["arrow"] = [name for name in by_kind["arrow"] if not PurePath(name).name.startswith("cache-")]
    if has_images and by_kind["parquet"]:
        by_kind["folder"] = list({name.rpartition("/")[0] for name in tree.files})
    kind = context.spec.kind or _choose_kind(tree, by_kind, has_images, context)
    if kind == "folder" and has_images:
        return kind, [tree]

    names = by_kind.get(kind, [])
    if any(map(has_video_suffix, tree.files)) and not _may_hold_pictures(tree, kind, names, context):
        refuse_only_videos(tree.files, tree.name, context)
    if kind == "urls" and not names:
        names = by_kind["parquet"]
    if not names:
        refuse_parts([tree.file(name) for name in sorted(tree.files)[:_MOST_PARTS]])
        if not context.spec.kind and (unread := why_unread(tree.files, context)):
            raise UsageError(f"{tree.name} holds nothing to encode: {unread}")
        what = f"nothing of the kind {kind}" if context.spec.kind else "no images, archives or tables"
        raise UsageError(f"{tree.name} holds {what}; found {patterns.summarize(tree.files)}")
    _refuse_archives_of_companions(names, tree.name, context)
    is_wanted = choose_split(splits_of_files(names), tree.name, context)
    return kind, [tree.file(name) for name in names if is_wanted(name)]
