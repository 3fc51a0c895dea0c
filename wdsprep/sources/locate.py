"""Tells what kind of source each thing is that the user named."""

import dataclasses
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import PurePath

from wdsprep.errors import SourceError, UsageError
from wdsprep.format import tar
from wdsprep.sources import members, patterns
from wdsprep.sources.finder import Finder
from wdsprep.sources.spec import Context, Tree
from wdsprep.storage.addresses import fingerprint, is_url, scrub
from wdsprep.storage.compression import Decompressed, read_whole
from wdsprep.storage.files import File
from wdsprep.text import decode_text

Found = tuple[str, File | Tree]

_SUFFIXES = {
    "tar": (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tzst"),
    "parquet": (".parquet", ".pq"),
    "zip": (".zip",),
    "urls": tuple(f".{text}{packed}" for text in ("csv", "tsv", "jsonl") for packed in ("", ".gz", ".zst")),
}
_PLURALS = {"tar": "tars", "parquet": "parquet files", "zip": "zips", "folder": "loose images"}
_SPLIT = re.compile(r"(?<![a-z])(train|val|validation|test)(?![a-z])")


def kind_by_name(name: str) -> str | None:
    return next((kind for kind, suffixes in _SUFFIXES.items() if name.lower().endswith(suffixes)), None)


def _entries(text: str) -> list[str]:
    lines = (line.strip().strip("\"'") for line in text.splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _kind_of_file(file: File, context: Context) -> str:
    if file.location.startswith("pipe:"):
        return "tar"
    if kind := kind_by_name(file.name):
        return kind
    with file.open() as handle:
        head = io.BufferedReader(Decompressed(handle, context.limits)).read(2**14)
    if tar.is_header(head):
        return "tar"
    if head.startswith((b"PK\x03\x04", b"PAR1")):
        return "zip" if head.startswith(b"PK") else "parquet"
    if members.is_image(file.name):
        raise UsageError(f"{file.name} is a single image; name the folder that holds it")
    text = decode_text(head).lstrip()
    if "\0" in text or not text:
        raise UsageError(f"{file.name} is no tar, zip, parquet, table or list; if it is, say which with --kind")
    first = (_entries(text) or [""])[0]
    if text.startswith("{") and not re.match(r"\{.*\}\s*\n\s*\{", text):
        return "coco" if re.search(r'"(images|annotations|info|licenses)"\s*:', text) else "urls"
    is_shard = first.startswith("pipe:") or kind_by_name(scrub(first).rstrip("}")) in ("tar", "parquet", "zip")
    return "shards" if is_shard else "urls"


def _archives(named: Mapping[str, list[str]], loose: Collection[str]) -> list[str]:
    """The kinds that hold samples. img2dataset's parquet files and a metadata table only describe others."""
    described = {name.rpartition("/")[0] for name in loose} | {name.rpartition(".tar")[0] for name in named["tar"]}
    tables = [
        name
        for name in named["parquet"]
        if not described or (name.rpartition(".")[0] not in described and PurePath(name).stem.lower() != "metadata")
    ]
    return [kind for kind, names in (("tar", named["tar"]), ("parquet", tables), ("zip", named["zip"])) if names]


def _contents(tree: Tree, context: Context, warn: Callable[[str], None]) -> Iterator[Found]:
    """A folder is one source if it holds images, and else stands for its archives or tables."""
    if context.prepared:
        yield "prepared", tree
        return
    images = sum(members.is_image(name, context.spec.image) for name in tree.files)
    named = {kind: sorted(x for x in tree.files if x.lower().endswith(ends)) for kind, ends in _SUFFIXES.items()}
    archives = _archives(named, tree.files if images else ())
    kind = context.spec.kind or (archives[0] if archives else "folder" if images else "urls")
    if not context.spec.kind and len(choices := [*archives, *(["folder"] if images else [])]) > 1:
        what = " and ".join(_PLURALS[choice] for choice in choices)
        raise UsageError(f"{tree.root.name} holds {what}; choose with {' or '.join(f'--kind {x}' for x in choices)}")
    if kind == "folder" and images:
        yield kind, tree
        return
    names = named.get(kind) or (named["parquet"] if kind == "urls" else [])
    if not names:
        what = f"nothing of the kind {kind}" if context.spec.kind else "no images, archives or tables"
        raise UsageError(f"{tree.root.name} holds {what}; found {patterns.summarize(tree.files)}")
    if len(splits := {match for name in names for match in _SPLIT.findall(name.lower())}) > 1:
        warn(f"{tree.root.name} holds the splits {', '.join(sorted(splits))}, and all are read; a pattern picks one")
    yield from ((kind, tree.file(name)) for name in names)


def _listed_shards(file: File, context: Context) -> Iterator[str]:
    with file.open() as handle:
        data = read_whole(handle, file.name, context.limits)
    for entry in _entries(decode_text(data)):
        if entry.startswith("pipe:"):
            raise UsageError(f"{file.name} lists a pipe: source; only the command line may name a command to run")
        if not file.is_local and not (is_url(entry) and not entry.startswith("file:")):
            entry = f"{file.name.rpartition('/')[0]}/{entry.removeprefix('file://').lstrip('/')}"
        elif not is_url(entry):
            entry = os.path.join(os.path.dirname(file.location), os.path.expanduser(entry))
        yield entry


def _resolve(sources: Sequence[str], finder: Finder, context: Context, warn: Callable[[str], None]) -> Iterator[Found]:
    for found in finder.find_all(sources):
        if isinstance(found, Tree):
            yield from _contents(found, context, warn)
            continue
        try:
            kind = context.spec.kind or _kind_of_file(found, context)
        except SourceError as error:
            raise SourceError(f"{found.name}: {error}") from None
        if kind == "folder":
            raise UsageError(f"{found.name} is not a folder; leave out --kind")
        if kind != "shards":
            yield kind, found
            continue
        for shard in finder.find_all(list(_listed_shards(found, context))):
            if isinstance(shard, Tree):
                raise UsageError(f"{found.name} lists the folder {shard.root.name}; list its shards instead")
            yield kind_by_name(shard.name) or "tar", shard


def locate(sources: Sequence[str], context: Context, warn: Callable[[str], None]) -> list[Found]:
    unique: dict[str, Found] = {}
    repeated = []
    for kind, found in _resolve(sources, Finder(context.limits, context.out), context, warn):
        file = found.root if isinstance(found, Tree) else found
        key = os.path.realpath(file.location) if file.is_local else file.location
        if file.version.startswith(("ETag", "blob")):  # the same file under two signatures
            key = f"{file.name} {file.identity}"
        if key in unique:
            repeated.append(file.name)
        unique.setdefault(key, (kind, found))
    if repeated:
        more = f" (and {len(repeated) - 1} more)" if len(repeated) > 1 else ""
        warn(f"{repeated[0]}{more} is named twice and is read once")
    roots = {key for key, (_, found) in unique.items() if isinstance(found, Tree)}
    for key in roots:
        if outer := next((parent for parent in map(str, PurePath(key).parents) if parent in roots), None):
            raise UsageError(f"{key} lies inside {outer}, so its images would count twice; name only one of them")
    # URLs or commands that differ only in what their names leave out.
    names = Counter(found.name for _, found in unique.values() if isinstance(found, File))
    return [
        (kind, dataclasses.replace(found, name=f"{found.name}#{fingerprint(found.location)}"))
        if isinstance(found, File) and names[found.name] > 1
        else (kind, found)
        for kind, found in unique.values()
    ]
