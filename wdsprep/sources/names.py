"""What a file's name says.

A family is all files whose names agree up to the first dot, which is WebDataset's idea of a sample.
It is too coarse: `v1.2.jpg` and `v1.3.jpg` are one family and two samples.
"""

import posixpath
import re
import unicodedata
from collections.abc import Iterator

IMAGE_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "apng", "webp", "avif", "gif", "bmp", "tif", "tiff"}
    | {"ppm", "pgm", "pbm", "pnm", "jp2", "heic", "heif", "jxl", "image", "img"}
)
VIDEO_SUFFIXES = frozenset({"mp4", "m4v", "mov", "mkv", "webm", "avi"})
_VIDEO_PAGE = re.compile(r"https?://(www\.|m\.)?(youtube\.com/(watch|shorts)|youtu\.be/|vimeo\.com/\d)")
_JUNK = frozenset({".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints", "@eaDir"})


def is_junk(path: str) -> bool:
    parts = path.split("/")
    return parts[-1].startswith("._") or not _JUNK.isdisjoint(parts)


def tidy(path: str) -> str:
    while path.startswith(("./", "/")):
        path = path.partition("/")[2]
    return path


def family(path: str) -> str:
    dot = path.find(".", path.rfind("/") + 2)
    return path if dot < 0 else path[:dot]


def is_image(path: str) -> bool:
    start, _, suffix = path.rpartition(".")
    return suffix.lower() in IMAGE_SUFFIXES and start[-1:] not in ("", "/")


def has_video_suffix(path: str) -> bool:
    start, _, suffix = path.rpartition(".")
    return suffix.lower() in VIDEO_SUFFIXES and start[-1:] not in ("", "/")


def is_a_videos_url(url: str) -> bool:
    return has_video_suffix(url.partition("?")[0]) or bool(_VIDEO_PAGE.match(url))


def is_media(path: str, videos: bool) -> bool:
    """`videos` says, here and elsewhere, whether those count too."""
    return is_image(path) or (videos and has_video_suffix(path))


def media_suffixes(videos: bool) -> list[str]:
    """A video comes before its thumbnail."""
    return [*(sorted(VIDEO_SUFFIXES) if videos else ()), *sorted(IMAGE_SUFFIXES)]


def without_image_suffix(path: str, videos: bool = False) -> str:
    return path.rpartition(".")[0] if is_media(path, videos) else path


def split_suffix(name: str) -> tuple[str, str]:
    if family(name) == name:
        return name, ""
    stem, _, suffix = name.rpartition(".")
    return stem, suffix


def prefixes(name: str) -> Iterator[str]:
    """`a.b.txt` gives `a.b`, then `a`."""
    shortest = len(family(name))
    while len(name) > shortest:
        name = name.rpartition(".")[0]
        yield name


def tidy_slashes(path: str) -> str:
    """Tables written on Windows use backslashes."""
    return posixpath.normpath(path.strip().removeprefix("file://").replace("\\", "/"))


def spelling(path: str) -> str:
    """A path in one spelling. macOS takes accents apart."""
    return unicodedata.normalize("NFC", tidy_slashes(path))
