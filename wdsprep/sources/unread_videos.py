"""Videos in the sources of a dataset of stills."""

import contextlib
import io
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO

from wdsprep.errors import Rejected, SourceError, UsageError
from wdsprep.media.video.reading import is_video
from wdsprep.sources.base import Context
from wdsprep.sources.names import has_video_suffix

TO_ENCODE_VIDEOS = (
    "name a video model, as in --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers, and leave `video: none` out. With --vae, "
    "give --frames"
)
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
