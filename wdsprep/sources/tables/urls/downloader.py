"""The process in which img2dataset runs. It reads a request on stdin and prints the failures.

img2dataset's `Downloader` does the work, with two parts replaced. Its fetch has no deadline and no size
limit, and opens file: URLs; its writer keeps the order of completion, which differs from run to run.
"""

import contextlib
import dataclasses
import functools
import io
import json
import math
import os
import sys
import tempfile
from typing import Any, BinaryIO

import pyarrow
from PIL import Image

from wdsprep.errors import Rejected
from wdsprep.limits import Limits
from wdsprep.media.images.color import srgb_transform
from wdsprep.media.images.decode import Header, decode_whole, pillow_settings, read_header
from wdsprep.media.images.spec import ImageSpec
from wdsprep.processes import die_with_parent
from wdsprep.sources.spec import DownloadSpec
from wdsprep.sources.tables.urls.raw import ORIGINAL_SIZE
from wdsprep.storage import tar
from wdsprep.storage.addresses import without_credentials
from wdsprep.storage.http.fetch import Fetcher
from wdsprep.text import storable

_BROWSER = "Mozilla/5.0 (X11; Linux x86_64) Gecko/20100101 Firefox/128.0"
_RESIZER_OPTIONS = {
    *("image_size", "resize_only_if_bigger", "upscale_interpolation", "downscale_interpolation", "skip_reencode"),
    *("encode_format", "encode_quality", "min_image_size", "max_image_area", "max_aspect_ratio"),
}
_FINDINGS = ("original_width", "original_height", "exif", "md5", "sha256", "sha512")


class _Collector:
    """Takes the place of img2dataset's sample writer."""

    def __init__(self, spool: BinaryIO) -> None:
        self.spool = spool
        self.images: dict[int, tuple[int, int, dict[str, Any]]] = {}
        self.failures: dict[int, list[str]] = {}

    def write(self, image: bytes | None, key: str, caption: None, meta: dict[str, Any]) -> None:
        if image is None:
            self.failures.setdefault(int(key), [meta["status"], str(meta["error_message"])])
        else:
            findings = {name: meta[name] for name in _FINDINGS if meta.get(name) is not None}
            if "original_width" in findings:  # a column of the list may have that name too
                findings[ORIGINAL_SIZE] = meta["original_width"], meta["original_height"]
            offset = self.spool.tell()
            self.images[int(key)] = offset, self.spool.write(image), findings

    def close(self) -> None:
        self.spool.flush()


def _fetch(fetcher: Fetcher, collector: _Collector, row: tuple[int, str], **_: Any) -> tuple[int, Any, Any]:
    try:
        return row[0], io.BytesIO(fetcher(row[1])), None
    except Rejected as rejected:
        collector.failures[row[0]] = [rejected.reason, storable(rejected.detail)]
        return row[0], None, rejected.reason


def _is_plain(data: bytes, header: Header, colors: ImageSpec) -> bool:
    """Whether img2dataset sees it rightly. It knows no rotation, profile or background, and turns 16 bits white."""
    has_other_colors = colors.color == "srgb" and header.profile and srgb_transform(header.profile, header.mode)
    is_deep = data.startswith(b"\x89PNG") and data[24] == 16
    is_usual = header.jpeg or (data.startswith((b"\x89PNG", b"RIFF")) and colors.background == ImageSpec().background)
    return is_usual and header.orientation == 1 and not (has_other_colors or is_deep)


def _resize(resizer: Any, colors: ImageSpec, limits: Limits, stream: io.BytesIO, boxes: Any) -> Any:
    """wdsprep decodes each image first, since img2dataset would fill what a damaged one lacks with grey."""
    data = stream.getvalue()
    try:
        header = read_header(data, limits)
        if boxes:  # they speak of the pixels as they are stored
            size = header.size[::-1] if header.orientation >= 5 else header.size
            header = dataclasses.replace(header, orientation=1, size=size)
        decoded = decode_whole(data, header, colors)
        if not _is_plain(data, header, colors):
            Image.fromarray(decoded.region()).save(stream := io.BytesIO(), "PNG", compress_level=0)
    except Rejected as rejected:
        return None, None, None, None, None, rejected.detail
    return resizer(stream, boxes)


def _run(request: dict[str, Any], settings: DownloadSpec, collector: _Collector, folder: str) -> None:
    from img2dataset import blurrer, downloader, resizer

    rows, colors = request["rows"], ImageSpec.model_validate(request["colors"])
    limits = Limits(pixels=request["max_pixels"], member_bytes=request["max_bytes"])
    token = settings.user_agent_token and settings.user_agent_token.strip().lower()
    directives = {directive.strip().lower() for directive in settings.disallowed_header_directives}
    fetcher = Fetcher(
        settings.timeout,
        settings.retries + 1,
        limits.member_bytes,
        settings.private_hosts,
        f"{_BROWSER} (compatible; {settings.user_agent_token or 'wdsprep'}; img2dataset)",
        lambda headers: downloader.is_disallowed(headers, token, directives),
    )
    downloader.download_image_with_retry = functools.partial(_fetch, fetcher, collector)
    columns = {"url": [storable(row[1]) for row in rows]}
    hash_column, hash_type = settings.verify_hash or (None, None)
    for name, source in ((hash_type, hash_column), ("boxes", settings.bbox_col)):
        if name and source:
            columns[name] = [json.loads(row[3])[source] for row in rows]
    if "boxes" in columns:  # a text table holds them as JSON
        columns["boxes"] = [json.loads(x or "[]") if isinstance(x, str) else x for x in columns["boxes"]]
    table = pyarrow.table(columns)
    with pyarrow.ipc.new_file(f"{folder}/rows.feather", table.schema) as writer:
        writer.write_table(table)
    resize = resizer.Resizer(
        resize_mode=settings.resize_mode or "no",
        disable_all_reencoding=settings.resize_mode is None,
        blurrer=blurrer.BoundingBoxBlurrer() if settings.bbox_col else None,
        **settings.model_dump(include=_RESIZER_OPTIONS, exclude_none=True),
    )
    downloader.Downloader(
        sample_writer_class=lambda *_: collector,
        resizer=functools.partial(_resize, resize, colors, limits) if settings.resize_mode else resize,
        thread_count=min(settings.thread_count, len(rows)),
        save_caption=False,
        extract_exif=settings.extract_exif,
        output_folder=folder,
        column_list=list(columns),
        timeout=settings.timeout,
        number_sample_per_shard=10 ** math.ceil(math.log10(len(rows) + 1)),
        oom_shard_count=1,
        compute_hash=settings.compute_hash,
        verify_hash_type=hash_type,
        encode_format=settings.encode_format,
        retries=settings.retries,
        user_agent_token=token,
        disallowed_header_directives=directives,
        blurring_bbox_col="boxes" if settings.bbox_col else None,
    ).download_shard((0, f"{folder}/rows.feather"))


def _write_tar(rows: list[Any], collector: _Collector, suffix: str, file: BinaryIO) -> None:
    for number, (offset, size, findings) in sorted(collector.images.items()):
        key, url, caption, meta = rows[number]
        members = {suffix: os.pread(collector.spool.fileno(), size, offset)}
        if caption is not None:
            members["txt"] = storable(caption).encode()
        members["json"] = json.dumps(findings | json.loads(meta) | {"url": without_credentials(url)}).encode()
        for name, data in members.items():
            file.write(tar.header(f"{key}.{name}".encode(), len(data)) + data + tar.padding(len(data)))
    file.write(tar.END)


def main() -> None:
    request = json.load(sys.stdin)
    die_with_parent(request["parent"])
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # it would ask the network for its newest version on import
    os.environ["OPENCV_IO_MAX_IMAGE_PIXELS"] = str(request["max_pixels"])
    rows, settings = request["rows"], DownloadSpec.model_validate(request["settings"])
    with open(request["spool"], "r+b") as spool, tempfile.TemporaryDirectory() as folder:
        collector = _Collector(spool)
        with contextlib.redirect_stdout(sys.stderr), pillow_settings():
            _run(request, settings, collector, folder)
        # img2dataset prints an exception, such as a full disk, and goes on without the row.
        if lost := len(rows) - len(collector.images) - len(collector.failures):
            sys.exit(f"{lost} rows were lost; is the disk full?")
        with open(request["tar"], "r+b") as file:
            _write_tar(rows, collector, settings.encode_format, file)
    json.dump({rows[number][0]: failure for number, failure in sorted(collector.failures.items())}, sys.stdout)


if __name__ == "__main__":
    main()
