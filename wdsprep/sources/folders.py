"""Folders of images: local, in a bucket, or in a Hub repository."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from wdsprep.errors import NotDamage, Rejected, describe
from wdsprep.records import Sample, Skip, Unit
from wdsprep.sources import catalog, members
from wdsprep.sources.packing import unpack
from wdsprep.sources.spec import Context, Listing, Tree
from wdsprep.storage.files import File
from wdsprep.storage.prefetch import ahead

_REMOTE_THREADS = 16


def add_units(tree: Tree, context: Context, listing: Listing) -> None:
    def identify(name: str) -> tuple[Any, Any]:
        if file := tree.files[name]:
            return [name, file.size, file.version], [file.location, file.name]
        try:
            status = os.stat(f"{tree.root.location}/{name}")
        except FileNotFoundError:
            return [name, None, None], None
        return [name, status.st_size, status.st_mtime_ns], None

    contents = catalog.Catalog(tree.root.name, tree.files, lambda name: tree.file(name).open(), context)
    contents.add_units("folder", identify, {"root": tree.root.location}, bool(context.spec.class_folders), listing)


def read(unit: Unit, context: Context) -> Iterator[Sample | Skip]:
    root, rows = (unit.access or {})["root"], unpack(unit)

    def read_file(content: Any, remote: Any) -> bytes:
        name, size, version = content
        if size is None:
            raise Rejected("broken_link", f"{name} points nowhere")
        members.check_size(name, size, context)
        try:
            with File(remote[0], remote[1], size, version).open() if remote else open(f"{root}/{name}", "rb") as file:
                data = file.read(size) if size else b""
                if not remote and ((now := os.fstat(file.fileno())).st_size, now.st_mtime_ns) != (size, version):
                    raise NotDamage(f"{name} changed while the job was running")
                return data
        except (PermissionError, FileNotFoundError) as error:
            if context.accept_damaged:  # one file must not cost the rest of its unit
                raise Rejected("damaged", describe(error)) from None
            raise

    if root.startswith("/"):
        for number, row in enumerate(rows, 1):
            yield catalog.to_sample(row, read_file, context, number / len(rows))
        return

    def fetch_sample(number: int) -> Sample | Skip:
        sample = catalog.to_sample(rows[number], read_file, context, (number + 1) / len(rows))
        if isinstance(sample, Skip) or (context.wanted and not context.wanted(sample)):
            return sample
        try:
            data = sample.image()
        except Rejected as rejected:
            return Skip(sample.key, rejected.reason, rejected.detail)
        return dataclasses.replace(sample, image=lambda: data)

    yield from (call.result() for _, call in ahead(fetch_sample, range(len(rows)), _REMOTE_THREADS))
