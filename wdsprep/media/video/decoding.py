"""Decodes mp4, mov, mkv, webm and avi with FFmpeg. A frame comes with its right time, and whole, or not at all."""

import heapq
import itertools
import re
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

import av

from wdsprep.errors import Rejected
from wdsprep.limits import Limits
from wdsprep.media.images.geometry import has_same_shape
from wdsprep.media.video import formats
from wdsprep.media.video.demuxing import Demuxer, damaged, decoder_options, survey
from wdsprep.media.video.display import Display, Shown
from wdsprep.media.video.ffmpeg_log import logged_faults
from wdsprep.media.video.frames import LONGEST_STILL, Frame

_STRICT = {"err_detect": "crccheck+explode"}  # fail, where a player would paint over the damage
# H.264 would then also fail on sound pictures: for broken metadata, or when it is told to forget a frame from
# before the keyframe where it began. So its log is read instead, and all complaints but these are damage.
_HARMLESS = re.compile("mmco: unref|number of reference frames|co located POCs|SEI|VUI")
_A_FRAME_FOR_EACH_PACKET = "h264", "hevc"  # other codecs have packets that rightly show nothing
_BLANK = bytes(12)
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop a WebM's transparency
_NEAR_SECONDS = 2.0  # without an index, decoding this far ahead is taken to cost less than a seek
_SEEK_MARGINS = 0, 1, 4, 16  # in seconds. After these, decoding starts at the first frame.
_MAX_STRETCH = 0.02
_PACKETS_FOR_THE_ORDER = 16
# A wait for the next frame may be a hole if it is longer than this many frames, within these bounds in seconds.
_HOLD_FRAMES, _HOLD_BOUNDS = 4, (0.5, LONGEST_STILL)


class Movie:
    def __init__(self, file: BinaryIO, format: str, limits: Limits) -> None:
        self._file, self._format, self._limits = file, format, limits
        self._survey = survey(file, format, limits)
        self._demuxer = Demuxer(file, format, limits, self._survey)
        try:
            self._look_at_first_frame()
        except BaseException:
            self.close()
            raise

    def _look_at_first_frame(self) -> None:
        stream, found = self._demuxer.stream, self._survey
        self._rate = found.rate(stream.guessed_rate, stream.average_rate)
        self.fps = float(self._rate)
        # An AVI has only the times at which frames are decoded. With B-frames, these are late by a fixed delay.
        self._is_delayed = bool(stream.codec_context.has_b_frames) and (self._format == "avi" or self._is_like_an_avi())
        decoded = self._decoded()
        first = next(decoded, None)
        if not first:
            raise damaged("none of its frames can be decoded")
        self._from_start: Iterator[tuple[int, Any]] | None = itertools.chain([first], decoded)
        self._origin, picture = first
        self._stored_size = picture.width, picture.height
        self._display = Display.of(picture, self._demuxer.stream.sample_aspect_ratio)
        self.size = self._display.size
        formats.check_size(self.size, self._limits)

        delay = self._origin - found.first_stamps[0] if self._is_delayed else 0
        self.last_time = max(self._time(found.last_stamp + delay), 0.0)
        self.longest_hold = min(max(_HOLD_FRAMES / self.fps, _HOLD_BOUNDS[0]), _HOLD_BOUNDS[1])
        self.duration = self.last_time + (1 / self.fps if 1 / self.fps <= LONGEST_STILL else 0)

    def _is_like_an_avi(self) -> bool:
        """A plain copy of one has those times too, although its container could hold better ones."""
        if not self._survey.is_in_order:
            return False
        decoder, packets = self._decoder(), list(itertools.islice(self._demuxer.packets(), _PACKETS_FOR_THE_ORDER))
        stamps = [picture.pts or 0 for packet in packets for picture in _decode(decoder, packet)[0]]
        self._reopen()
        return stamps != sorted(stamps) and not any(packet.is_discard for packet in packets)

    def _reopen(self) -> None:
        self._demuxer.close()
        self._demuxer = Demuxer(self._file, self._format, self._limits, self._survey)

    def close(self) -> None:
        self._from_start = None
        self._demuxer.close()

    def _time(self, stamp: int) -> float:
        """Matroska rounds times to milliseconds. That is undone, so that all containers give the same frames."""
        time = (stamp - self._origin) * self._survey.tick
        regular = round(time * self._rate) / self._rate
        return float(regular if abs(time - regular) <= min(float(self._survey.tick), 0.001) else time)

    def _stamp(self, time: float) -> int:
        return self._origin + int(min(time, self.last_time) / self._survey.tick)

    def is_worth_seeking(self, now: float, wanted: float) -> bool:
        if self._is_delayed or wanted <= now:
            return False
        index, stamp = self._demuxer.stream.index_entries, self._stamp(wanted)
        if len(index) and index[len(index) - 1].timestamp >= stamp or self._format == "mov":
            keyframe = index.search_timestamp(stamp)
            return keyframe >= 0 and index[keyframe].timestamp > self._stamp(now)
        return wanted - now > _NEAR_SECONDS

    def frames(self, since: float) -> Generator[Frame, None, None]:
        time = -1.0
        for stamp, picture in self._decoded_from(since):
            size = picture.width, picture.height
            formats.check_size(size, self._limits)
            time = self._time(stamp)
            if not has_same_shape(self._stored_size, size, _MAX_STRETCH):
                before = "x".join(map(str, self._stored_size))
                raise Rejected("size_changes", f"it starts as {before}, and is {size[0]}x{size[1]} at {time:.2f} s")
            yield Shown(time, picture, self._display)
        if time < self.last_time - self.longest_hold:
            raise damaged(f"its frames go on to {self.last_time:.2f} s, and none after {time:.2f} s can be decoded")

    def _decoded_from(self, since: float) -> Iterator[tuple[int, Any]]:
        """A seek may land late, or on a frame that needs earlier ones. So the first frame after it is checked."""
        from_start, self._from_start = self._from_start, None
        if self.is_worth_seeking(0.0, since):
            from_start = None
            for margin in _SEEK_MARGINS:
                if margin >= since or not self._demuxer.seek(self._stamp(since - margin)):
                    break
                decoded = self._decoded()
                try:
                    first = next(decoded, None)
                except Rejected:  # if it is damage, it is met again on the way from an earlier keyframe
                    continue
                if first and first[1].key_frame and self._time(first[0]) <= since:
                    return itertools.chain([first], decoded)
        if from_start:
            return from_start
        self._reopen()
        return self._decoded()

    def _decoder(self) -> Any:
        stream = self._demuxer.stream
        decoder = stream.codec_context
        has_alpha = any(name.lower() == "alpha_mode" and value == "1" for name, value in stream.metadata.items())
        if has_alpha and _WITH_ALPHA.get(decoder.name) in av.codecs_available:
            decoder = av.CodecContext.create(_WITH_ALPHA[decoder.name], "r")
        if not decoder.is_open:
            decoder.options = decoder_options(self._limits) | ({} if decoder.name == "h264" else _STRICT)
        return decoder

    def _decoded(self) -> Iterator[tuple[int, Any]]:
        """Timestamps and pictures, from where the demuxer stands."""
        decoder, tick = self._decoder(), self._survey.tick
        is_counted = decoder.name in _A_FRAME_FOR_EACH_PACKET and self._format != "avi" and not self._is_delayed
        awaited: list[int] = []  # a heap of the timestamps that went into the decoder
        last: int | None = None

        def fault(what: str) -> Rejected:
            seconds = 0 if last is None else (last - self._survey.first_stamps[0]) * tick
            return damaged(f"after {float(seconds):.2f} s, {what}")

        for packet, is_leading in _from_a_keyframe(self._demuxer.packets()):
            if is_counted and packet is not None and packet.pts is not None and not packet.is_discard:
                heapq.heappush(awaited, packet.pts)
            pictures, complaint = _decode(decoder, packet)
            if complaint and not is_leading:
                raise fault(f"a frame cannot be decoded: {complaint}")
            for picture in pictures:
                stamp = picture.dts if self._is_delayed else picture.pts
                if stamp is None:
                    stamp = 0 if last is None else last + max(round(1 / (self._rate * tick)), 1)
                if picture.is_corrupt:
                    raise fault("a part of a frame is missing")
                if last is not None and stamp < last:
                    raise fault("its times run backwards")
                while awaited and awaited[0] <= stamp:
                    # Leading frames may be left out, and two fields may make one frame.
                    if heapq.heappop(awaited) < stamp and last is not None and not picture.interlaced_frame:
                        raise fault("a frame is missing")
                if stamp != last:  # a frame that is on the screen for no time is never seen
                    last = stamp
                    yield stamp, picture


def _has_blank(decoder: Any, packet: Any) -> bool:
    """H.264 and HEVC never code a run of zeros, yet their decoders make pictures of the holes in a download."""
    if decoder.name == "h264":  # which may be padded: at a frame's end, and anywhere in the profiles of studios
        return "Intra" not in (decoder.profile or "") and _BLANK in bytes(packet).rstrip(b"\0")
    return decoder.name == "hevc" and _BLANK in bytes(packet)


def _decode(decoder: Any, packet: Any) -> tuple[list[Any], str | None]:
    """The pictures that are ready now, and what is wrong with the packet. Frames shown before it may refer to it."""
    if packet is not None and _has_blank(decoder, packet):
        return [], "a part of it is blank"
    try:
        with logged_faults("h264") as faults:
            pictures = decoder.decode(packet)
    except av.FFmpegError as error:
        return [], error.strerror or "its data is invalid"
    return pictures, next(itertools.filterfalse(_HARMLESS.search, faults), None)


def _from_a_keyframe(packets: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    """The packets and then None, which empties a decoder, each with whether it is a leading one.

    A leading frame is stored after the first keyframe and shown before it. It may refer to frames that a seek has
    passed over, or that were left behind when the file was copied out of a longer one.
    """
    first = None
    for packet in itertools.dropwhile(lambda packet: not packet.is_keyframe, packets):
        first = packet.pts if first is None else first
        yield packet, packet.pts is not None and packet.pts < first
    yield None, False
