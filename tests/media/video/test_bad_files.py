import io
import itertools
import random
import struct

import av
import numpy as np
import pytest
import videos
from clipped import all_frames, clips_of, opened, refusal

from wdsprep.errors import Rejected, TransientError
from wdsprep.limits import Limits
from wdsprep.media.video.reading import Video

SCENE = videos.scene(0, 100, (96, 64))
KINDS = {
    "mp4": lambda: videos.encoded(SCENE),
    "fragments": lambda: videos.encoded(SCENE, options={"g": "9"}, muxing={"movflags": "frag_keyframe+empty_moov"}),
    "hevc": lambda: videos.encoded(SCENE, codec="libx265"),
    "mkv": lambda: videos.encoded(SCENE, format="matroska"),
    "webm": lambda: videos.encoded(SCENE, format="webm"),
    "live webm": lambda: videos.encoded(SCENE, format="webm", muxing={"live": "1"}),
    "avi": lambda: videos.encoded(SCENE, format="avi"),
    "gif": lambda: videos.animation(SCENE[:20, :16, :16]),
    "webp": lambda: videos.animation(SCENE[:20, :16, :16], format="WEBP"),
}


def packets_of(data):
    """Where each one's data starts and stops in the file."""
    with av.open(io.BytesIO(data)) as container:
        places = [(data.index(bytes(one), one.pos), one.size) for one in container.demux() if one.size]
    return [(start, start + size) for start, size in places]


def overwritten(data, start, stop, byte=b"\0"):
    return data[:start] + byte * (stop - start) + data[stop:]


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_without_its_end_is_refused_although_its_head_is_whole(kind):
    data = KINDS[kind]()
    assert clips_of(data, frames=5)
    assert refusal(clips_of, data[: len(data) * 4 // 5], frames=5).reason == "video_cut_off"


@pytest.mark.slow
def test_a_cut_off_mp4_with_its_index_first():
    data = videos.ffmpeg(KINDS["mp4"](), "-c", "copy", "-movflags", "faststart")
    assert refusal(opened, data[: packets_of(data)[80][0]]).reason == "video_cut_off"


# In VP9, any bytes after a frame's header are a valid picture, so no decoder can tell that they were changed.
@pytest.mark.parametrize(
    ("kind", "part"), [*itertools.product(["mp4", "hevc", "mkv", "avi"], ["all", "second half"]), ("webm", "all")]
)
def test_a_damaged_frame_is_never_patched(kind, part):
    data = KINDS[kind]()
    start, stop = max(packets_of(data)[40:60], key=lambda place: place[1] - place[0])
    broken = overwritten(data, start if part == "all" else (start + stop) // 2, stop)
    assert refusal(clips_of, broken, frames=81).reason == "damaged_video"
    assert np.array_equal(clips_of(broken, frames=17)[0].frames, videos.frames_of(data)[:17])


@pytest.mark.parametrize("kind", ["mkv", "webm", "avi"])
def test_frames_that_a_demuxer_steps_over(kind):
    data = videos.encoded(
        SCENE, format=kind.replace("mkv", "matroska"), options={"g": "4"}, muxing={"cluster_size_limit": "1"}
    )
    places = packets_of(data)
    assert refusal(all_frames, overwritten(data, places[69][1], places[72][0])).reason == "damaged_video"


def test_a_frame_that_the_decoder_drops():
    data = KINDS["mp4"]()
    start, _ = min(packets_of(data)[40:60], key=lambda place: place[1] - place[0])
    assert refusal(all_frames, overwritten(data, start + 4, start + 5, b"\x0c")).reason == "damaged_video"  # filler


@pytest.mark.parametrize("kind", ["mp4", "mkv", "avi", "gif", "webp"])
def test_each_limit(kind):
    data, size = KINDS[kind](), "member_bytes" if kind in ("gif", "webp") else "video_bytes"
    for name, reason in (("frames", "too_many_frames"), ("frame_pixels", "too_many_pixels"), (size, "too_large")):
        error = refusal(all_frames, data, **{name: 15})
        assert error.reason == reason and f"--set limits.{name}=" in error.detail


def test_no_other_file_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = videos.encoded(SCENE, format="mov")
    (tmp_path / "other.mov").write_bytes(data)
    for listing in (
        b"ffconcat version 1.0\nfile other.mov\n",
        b"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\nother.mov\n",
    ):
        assert refusal(opened, listing).reason == "unreadable_video"
        assert refusal(opened, b"\0\0\0\x08free" + listing).reason == "video_cut_off"

    # QuickTime's own way to say that a track's data is in another file.
    path = b"\0\x02" + struct.pack(">H", 10) + b":other.mov" + b"\xff\xff\0\0"
    alias = bytes(10 + 28 + 12 + 64 + 16) + struct.pack(">HH", 1, 1) + bytes(16) + path
    entry, place = struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias, data.index(b"dref") + 12
    linked = bytearray(data[:place] + entry + data[place + 12 :])
    for box in b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref":
        at = linked.index(box) - 4
        struct.pack_into(">I", linked, at, int.from_bytes(linked[at : at + 4]) + len(alias))
    assert "refers to another file" in refusal(opened, bytes(linked)).detail


class Failing(io.BytesIO):
    reads_left = 0

    def read(self, size=-1):
        self.reads_left -= 1
        if self.reads_left == -1:
            raise TransientError("the connection broke")
        return super().read(size)


@pytest.mark.parametrize("kind", ["mp4", "webm", "avi", "gif", "webp"])
def test_a_failed_read_is_not_taken_for_damage_or_the_end(kind):
    def read_all(reads_left):
        file.reads_left = reads_left
        with Video(file, Limits()) as video:
            list(video.frames())

    file = Failing(KINDS[kind]())
    read_all(10**6)
    reads = 10**6 - file.reads_left
    for reads_left in {*range(0, reads, reads // 12 + 1), reads - 1}:
        with pytest.raises(TransientError):
            read_all(reads_left)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_hole_of_zeros_gives_the_right_frames_or_none(seed):
    """Each frame is looked at as it comes, since B-frames are shown before the damaged frame that they refer to."""
    dice = random.Random(seed)
    for kind in "mp4", "hevc", "mkv":
        data = KINDS[kind]()
        right, places = videos.frames_of(data), packets_of(data)
        for start, stop in dice.sample([place for place in places if place[1] - place[0] > 60], 8):
            hole = dice.randrange(start, stop - 40)
            with pytest.raises(Rejected), opened(overwritten(data, hole, hole + 32)) as video:
                for frame in video.frames():
                    assert np.array_equal(frame.whole(), right[round(frame.time * 16)])


def test_the_log_of_the_calling_program_is_left_as_it_was(capfd):
    data = KINDS["mp4"]()
    refusal(all_frames, overwritten(data, *packets_of(data)[50]))
    assert (av.logging.get_level(), av.logging.get_skip_repeated(), capfd.readouterr().err) == (None, True, "")
