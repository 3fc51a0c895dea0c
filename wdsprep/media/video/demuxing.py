"""A container's packets, and what they say about a video before any is decoded."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, BinaryIO

import av
from av.stream import Discard, Disposition

from wdsprep.errors import Rejected
from wdsprep.limits import Limits
from wdsprep.media.video import formats
from wdsprep.media.video.ffmpeg_log import logged_faults
from wdsprep.media.video.frames import usual_gaps
from wdsprep.media.video.shared_file import SharedFile
from wdsprep.storage.liveness import beat

_PICTURES = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
_PACKETS_FOR_THE_RATE = 64
_MOST_REORDERED = 16  # how far from its place in time a frame can be stored
_THE_END = 2**60
_STEPS_OVER_DAMAGE = "matroska"


def damaged(detail: str) -> Rejected:
    return Rejected("damaged_video", detail)


def decoder_options(limits: Limits) -> dict[str, str]:
    """The workers are the parallelism. FFmpeg counts the padding among a frame's pixels."""
    return {"threads": "1", "max_pixels": str(min(2 * limits.frame_pixels + 2**16, 2**31 - 1))}


def _played(container: Any) -> Any:
    """The stream that a player takes: no cover picture, the one marked as the default, and else the largest."""
    streams = [stream for stream in container.streams.video if not stream.disposition & _PICTURES]
    if not streams:
        raise Rejected("unreadable_video", "it has no video stream")
    known = [stream for stream in streams if stream.codec_context and stream.time_base]
    if not known:
        raise Rejected("unreadable_video", "FFmpeg has no decoder for its codec")
    return max(known, key=lambda one: (one.frames != 1, Disposition.default in one.disposition, one.width * one.height))


class Demuxer:
    """One stream of a file. FFmpeg may use one demuxer and one decoder, and may open no other file or URL."""

    def __init__(self, file: BinaryIO, format: str, limits: Limits, survey: "Survey | None" = None) -> None:
        """Without a survey, nothing is decoded."""
        self._file, self._format, self._limits = SharedFile(file), format, limits
        allowed = {
            "format_whitelist": format,
            "protocol_whitelist": "none",
            "codec_whitelist": survey.decoder if survey else "none",
        }
        try:
            with logged_faults(_STEPS_OVER_DAMAGE) as errors:
                self._container: Any = av.open(
                    self._file,
                    "r",
                    format=format,
                    options=decoder_options(limits),
                    container_options=allowed,
                    metadata_errors="replace",
                )
        except av.FFmpegError as error:
            raise Rejected("unreadable_video", f"its header cannot be read: {error.strerror}") from None
        finally:
            self._file.raise_fault()
        try:
            self.stream: Any = self._container.streams[survey.stream] if survey else _played(self._container)
            self._check(errors)
        except Rejected:
            self.close()
            raise
        for stream in self._container.streams:
            if stream.index != self.stream.index:
                stream.discard = Discard.all

    def close(self) -> None:
        self._container.close()

    @staticmethod
    def _check(errors: list[str]) -> None:
        for error in errors:
            if "ended prematurely" in error:
                raise formats.cut_off("it ends in the middle of a frame")
            raise damaged(error)

    def seek(self, stamp: int) -> bool:
        """To a keyframe that should be at or before that timestamp."""
        try:
            self._container.seek(stamp, stream=self.stream)
        except av.FFmpegError:
            return False
        finally:
            self._file.raise_fault()
        return True

    def packets(self) -> Iterator[Any]:
        source = self._container.demux(self.stream)
        for count in itertools.count():
            try:
                with logged_faults(_STEPS_OVER_DAMAGE) as errors:
                    packet = next(source, None)
            except av.FFmpegError as error:
                raise damaged(f"its packets cannot be read: {error.strerror}") from None
            finally:
                self._file.raise_fault()
            self._check(errors)
            if packet is None:
                return
            if count > self._limits.frames:
                raise formats.too_many_frames(self._limits)
            beat()
            if packet.is_corrupt:
                raise formats.cut_off("it ends in the middle of a frame")
            if packet.size:  # an empty one would tell the decoder that the video is over
                self._check_place(packet)
                yield packet

    def _check_place(self, packet: Any) -> None:
        """An AVI's frames have no times but their count, so a lost one would make all later ones early."""
        if self._format != "avi" or packet.dts is None:
            return
        index = self.stream.index_entries
        at = index.search_timestamp(packet.dts, any_frame=True)
        if at >= 0 and index[at].timestamp == packet.dts and index[at].size != packet.size:
            raise damaged(f"frame {packet.dts} is not the one that its index lists")

    def stamps(self) -> Iterator[int]:
        """The timestamp of each frame that is shown, in the order of the file."""
        for packet in self.packets():
            stamp = packet.dts if self._format == "avi" else packet.pts
            if stamp is not None and not packet.is_discard:  # an edit list hides those
                yield stamp


@dataclass(frozen=True, slots=True)
class Survey:
    """Headers may lack a rate or a duration, or state wrong ones, so these come from the first and last packets."""

    stream: int
    decoder: str
    tick: Fraction  # the seconds in one step of a timestamp
    first_stamps: list[int]  # in order
    last_stamp: int
    is_in_order: bool  # whether the first frames are stored in the order of their timestamps

    def rate(self, *stated: Fraction | None) -> Fraction:
        """The first stated rate that the frames bear out, or else their mean rate."""
        gaps = usual_gaps([later - earlier for earlier, later in itertools.pairwise(self.first_stamps)])
        steps, seconds = len(gaps), sum(gaps) * self.tick
        for rate in stated:
            if rate and rate > 0 and abs(seconds * rate - steps) < 0.25:
                return Fraction(rate)
        return steps / seconds if steps else Fraction(25)


def survey(file: BinaryIO, format: str, limits: Limits) -> Survey:
    with contextlib.closing(Demuxer(file, format, limits)) as demuxer:
        stream = demuxer.stream
        formats.check_size((stream.width, stream.height), limits)
        if len(stream.index_entries) > limits.frames:
            raise formats.too_many_frames(limits)
        head = list(itertools.islice(demuxer.stamps(), _PACKETS_FOR_THE_RATE))
        if not head:
            raise Rejected("unreadable_video", "it holds no frames, or only refers to another file for them")
        first_stamps, last = sorted(set(head)), max(head)
        if len(head) == _PACKETS_FOR_THE_RATE:
            first_stamps = first_stamps[:-_MOST_REORDERED] or first_stamps
            tail = max(demuxer.stamps(), default=None) if demuxer.seek(_THE_END) else None
            last = max(last, _last_of_all(file, format, limits) if tail is None else tail)
        tick = Fraction(stream.time_base)
        return Survey(stream.index, stream.codec_context.name, tick, first_stamps, last, head == sorted(head))


def _last_of_all(file: BinaryIO, format: str, limits: Limits) -> int:
    with contextlib.closing(Demuxer(file, format, limits)) as demuxer:
        return max(demuxer.stamps())
