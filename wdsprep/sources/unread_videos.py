"""Videos that are not read: those in the sources of a dataset of stills, and those of other formats."""

import contextlib
import io
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import BinaryIO

from wdsprep.errors import Rejected, SourceError, UsageError
from wdsprep.media.video.reading import is_video
from wdsprep.sources.base import Context
from wdsprep.sources.names import has_video_suffix
from wdsprep.text import counted

TO_ENCODE_VIDEOS = (
    "name a video model, as in --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers, and leave `video: none` out. With --vae, "
    "give --frames"
)
_OTHER_FORMATS = (".mpg", ".mpeg", ".vob", ".wmv", ".flv", ".ts", ".mts", ".m2ts", ".3gp", ".ogv", ".mxf")
_ANIMATIONS_TO_TRY = 2000, 64  # on a disk, and elsewhere


class VideosFound(UsageError):
    """A video model was given no `video`, and took the sources for stills. This makes a new dataset one of clips."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} is a video, and this dataset holds stills, since its sources had no video when it was begun or "
            "first looked at. To encode the videos too, choose another --out and add --set video=true. To leave them "
            "out, add --set video=none"
        )


def only_videos(source: str) -> UsageError:
    return UsageError(f"{source} holds videos and no pictures. To encode videos, {TO_ENCODE_VIDEOS}")


def why_unread(names: Collection[str], context: Context) -> str:
    """What to tell of the videos among the files, if some are not read."""
    if not context.video and (videos := list(filter(has_video_suffix, names))):
        fix = f"To encode videos, {TO_ENCODE_VIDEOS}"
        return f"{counted(len(videos), 'video')} such as {videos[0]} will not be read. {fix}"
    may_take_videos = context.video or context.expects_no_videos
    if may_take_videos and (others := [name for name in names if name.lower().endswith(_OTHER_FORMATS)]):
        return f"{counted(len(others), 'video')} such as {others[0]} will not be read; convert that format to mp4"
    return ""


def refuse_unexpected(names: Iterable[str], context: Context) -> None:
    """Raises VideosFound."""
    if context.expects_no_videos and (name := next(filter(has_video_suffix, names), None)):
        raise VideosFound(name)


def moves(file: BinaryIO | bytes) -> bool:
    """Whether its content is a video's, or an animation's."""
    return is_video(io.BytesIO(file) if isinstance(file, bytes) else file)


def look_for_animations(names: Sequence[str], open: Callable[[str], BinaryIO], is_near: bool) -> None:
    """Raises VideosFound. Of many GIFs and WebPs it tries some, evenly spread."""
    most = _ANIMATIONS_TO_TRY[not is_near]
    for suffix in (".gif", ".webp"):
        own = [name for name in names if name.lower().endswith(suffix)]
        for name in own[:: len(own) // most + 1]:
            with contextlib.suppress(OSError, SourceError, Rejected), open(name) as handle:
                if moves(handle):
                    raise VideosFound(name)
