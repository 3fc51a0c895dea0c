"""Folders of images, on a disk or in a bucket."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from wdsprep.errors import NotDamage, Rejected
from wdsprep.records import Sample, SampleFile, Skip, Unit, Version
from wdsprep.sources.arranging import companions
from wdsprep.sources.arranging.files import Files
from wdsprep.sources.base import Context, Listing, Source, Tree
from wdsprep.sources.confined import LocalFiles
from wdsprep.sources.finding import patterns
from wdsprep.sources.packing import unpack
from wdsprep.sources.streamed import Recent, StreamedFile, chunks_of, on_disk
from wdsprep.sources.trees import catalog
from wdsprep.storage.files import File
from wdsprep.storage.streams.prefetch import ahead

_REMOTE_THREADS = 16
_REMOTE_THREADS_FOR_VIDEOS = 2  # twice as many copies may wait in TMPDIR


@dataclass(frozen=True, slots=True)
class FolderAccess:
    root: str
    rows: str  # packed


def _describe_file(tree: Tree, name: str) -> tuple[Any, Any]:
    """Its name, size and stamp; and for a remote file, its location and its public name."""
    if file := tree.files.get(name):
        return [name, file.size, file.stamp.text], [file.location, file.name]
    try:
        status = os.stat(f"{tree.root.location}/{name}")
    except FileNotFoundError:
        return [name, None, None], None
    return [name, status.st_size, status.st_mtime_ns], None


def _with_folders_beside(tree: Tree, context: Context) -> Tree:
    """A pattern's folder may lie beside the source or elsewhere, and not in it. Its files are listed as if it did."""
    files, root = dict(tree.files), tree.root.location
    for pattern in companions.all_patterns(context) if tree.root.is_local else ():
        folder = pattern.folder
        place = os.path.normpath(os.path.join(root if folder.startswith("../") else os.path.dirname(root), folder))
        if folder and place != root and os.path.isdir(place) and not any(f"/{folder}" in f"/{x}" for x in tree.files):
            names = (name for name in patterns.walk(place, context.out) if pattern.stem(folder + name))
            files |= {folder + name: File.local(f"{place}/{name}") for name in names}
    return dataclasses.replace(tree, files=files)


def _read_local(root: str, name: str, size: int, modified: int) -> bytes:
    with open(f"{root}/{name}", "rb") as file:
        data, now = file.read(size), os.fstat(file.fileno())
    if (now.st_size, now.st_mtime_ns) != (size, modified):
        raise NotDamage(f"{name} changed while the job was running")
    return data


def _read_file(root: str, context: Context, content: Any, remote: Any) -> bytes:
    name, size, stamp = content
    if size is None:
        raise Rejected("broken_link", f"{name} points nowhere")
    context.check_size(name, size)
    try:
        if not remote:
            return _read_local(root, name, size, stamp)
        with File(remote[0], remote[1], size, Version(stamp)).open() as file:
            return file.read(size)
    except (FileNotFoundError, PermissionError) as error:
        raise context.cannot_open(name, error) from None


def _video(root: str, context: Context, content: Any, remote: Any) -> SampleFile:
    name, size, stamp = content
    if not remote:
        return on_disk(f"{root}/{name}", name, size, stamp, context)

    def chunks() -> Iterator[bytes]:
        with context.opening(name):
            yield from chunks_of(File(remote[0], remote[1], size, Version(stamp)).open)

    return StreamedFile(name, size, context, chunks=chunks)


def _file(root: str, context: Context, videos: Recent, content: Any, remote: Any) -> SampleFile:
    if context.video and content[1] is not None and context.is_video(content[0]):
        return videos.get(content[0], functools.partial(_video, root, context, content, remote))
    return SampleFile(functools.partial(_read_file, root, context, content, remote))


def _with_images_fetched(sample: Sample | Skip, context: Context) -> Sample | Skip:
    if isinstance(sample, Skip) or not context.is_wanted(sample):
        return sample
    try:
        images = {name: file.held() for name, file in sample.images.items()}
        for file in images.values():
            file.xxh3() if file.is_streamed else file.read()
    except Rejected as rejected:
        return Skip(sample.key, rejected.reason, rejected.detail)
    return dataclasses.replace(sample, images=images)


class Folders(Source[FolderAccess]):
    access_type = FolderAccess

    def list_units(self, found: Tree, context: Context, listing: Listing) -> None:
        found = _with_folders_beside(found, context)
        files = Files(found.name, sorted(found.files), lambda name: found.file(name).open(), table=found.table)
        if found.root.is_local:
            files.folder, files.local = found.root.location, LocalFiles([found.root.location], context)
        catalog.Catalog(files, context, listing).add_units(
            "folder",
            functools.partial(_describe_file, found),
            functools.partial(FolderAccess, found.root.location),
            class_folders=bool(context.spec.class_folders),
        )

    def holds_its_pictures(self, access: FolderAccess) -> bool:
        return True

    def is_local(self, access: FolderAccess) -> bool:
        return access.root.startswith("/")

    def read(self, unit: Unit, access: FolderAccess, context: Context) -> Iterator[Sample | Skip]:
        file = functools.partial(_file, access.root, context, Recent())
        find = LocalFiles([access.root] * self.is_local(access), context).find
        rows = catalog.UnitRows(unpack(access.rows), file, find, context)
        numbers = range(len(rows.rows))
        if self.is_local(access):
            yield from map(rows.sample, numbers)
            return
        has_videos = any(context.is_video(x[0]) for row in rows.rows for x in catalog.Listed(*row[0]).files)
        threads = _REMOTE_THREADS_FOR_VIDEOS if has_videos else _REMOTE_THREADS
        for _, call in ahead(lambda n: _with_images_fetched(rows.sample(n), context), numbers, threads):
            yield call.result()
