"""Frames that carry their own number show which one a moment got."""

import dataclasses
import io
import json
import struct
from fractions import Fraction

import numpy as np
import pytest
import videos
from clipped import clips_of, number, opened, refusal, whole

from wdsprep.limits import Limits
from wdsprep.media.video import demuxing
from wdsprep.media.video.clips import choose_clips, take_clip
from wdsprep.media.video.reading import Video
from wdsprep.media.video.spec import VideoSpec
from wdsprep.records import Clip

NTSC = Fraction(30000, 1001)
SHORT_GOPS = {"g": "12"}


def numbers(data, stretch=(0, None), **spec):
    return [taken.frames for taken in clips_of(data, stretch, number, cuts="ignore", **spec)]


def assert_nearest(data, times, slack=1e-5):
    taken = clips_of(data, render=number, frames=(5, 17), fps=16, clips="chunk", cuts="ignore")
    assert sum(one.clip.frames for one in taken) > times[-1] * 16 - 5
    for one in taken:
        moments = one.clip.start + np.arange(one.clip.frames) / 16
        best = np.abs(moments[:, None] - times).min(1)
        assert (np.abs(moments - times[one.frames]) <= best + slack).all()


@pytest.mark.parametrize("format", ["mp4", "mov", "matroska", "webm", "avi"])
@pytest.mark.parametrize("fps", [24, NTSC, 60])
def test_each_moment_gets_the_nearest_frame(format, fps):
    data = videos.encoded(videos.numbered(130), fps, format)
    assert_nearest(data, np.arange(130) / float(fps))
    with opened(data) as video:
        assert (video.fps, video.duration) == pytest.approx((float(fps), float(130 / fps)))


@pytest.mark.parametrize(("format", "slack"), [("mp4", 1e-4), ("matroska", 0.003), ("webm", 0.003)])
def test_a_variable_rate_and_a_late_start(format, slack):
    times = np.cumsum(np.random.default_rng(0).choice([1 / 60, 1 / 30, 1 / 24, 0.11], 120))
    assert_nearest(videos.encoded(videos.numbered(120), 30, format, times=times + 7), times - times[0], slack)


@pytest.mark.parametrize("codec", ["libx264", "mpeg4", "mpeg2video", "mjpeg"])
def test_an_avi_has_no_times_of_its_own(codec):
    layout = {"pix_fmt": "yuvj420p"} if codec == "mjpeg" else {"options": {"bf": "2", "g": "12"}}
    data = videos.encoded(videos.numbered(100), 25, "avi", codec, **layout)
    assert numbers(data, frames=100, fps="native") == [list(range(100))]
    assert numbers(data, (3, None), frames=25, fps="native") == [list(range(75, 100))]


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_an_avi_that_was_copied_into_an_mp4(codec):
    data = videos.encoded(videos.numbered(100), 25, "avi", codec, options={"bf": "2", "g": "12", "b_strategy": "0"})
    copy = videos.ffmpeg(data, "-c", "copy")
    assert numbers(copy, frames=100, fps="native") == [list(range(100))]
    assert numbers(copy, (3, None), frames=25, fps="native") == [list(range(75, 100))]


def test_all_containers_break_a_tie_alike():
    files = [videos.encoded(videos.numbered(60), 24, format) for format in ("mp4", "matroska", "avi")]
    assert [numbers(data, frames=33, fps=16) for data in files] == [[[3 * at // 2 for at in range(33)]]] * 3


def test_a_lower_rate_repeats_frames_and_counts_them():
    (taken,) = clips_of(videos.encoded(videos.numbered(20), 8), render=number, frames=17, fps=16, cuts="ignore")
    assert (taken.frames, taken.repeated) == ([at // 2 for at in range(17)], 8)
    assert taken.clip == Clip(0, 17, 16, 8)


def test_no_frame_is_repeated_across_a_hole():
    data = videos.encoded(videos.numbered(40), 16, times=[at / 16 + 3 * (at >= 20) for at in range(40)])
    assert numbers(data, frames=17, fps=16, clips="chunk") == [list(range(17)), list(range(20, 37))]
    assert refusal(numbers, data, frames=33, fps=16).reason == "no_long_shot"
    with opened(data) as video:
        assert refusal(take_clip, video, Clip(0, 33, 16, 16), number, lambda _: []).reason == "damaged_video"


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_screen_that_stands_still_is_no_hole(format):
    screen = np.full((24, 96, 96, 3), 200, np.uint8)
    for at in range(24):
        screen[at, 40:44, 2 * at : 2 * at + 2] = 0  # a cursor
    data = videos.encoded(screen, 16, format, times=[at / 16 + 3 * (at >= 12) for at in range(24)])
    (taken,) = clips_of(data, render=lambda frame: round(frame.time * 16), frames=(17, 72), fps=16)
    assert taken.frames == [*range(11), *[11] * 48, 60, *range(60, 72)]


def test_a_pause_in_an_animation_lasts_as_in_a_browser_and_is_not_its_rate():
    data = videos.animation(videos.numbered(12), [2000] + [100] * 11)
    assert numbers(data, frames=31, fps="native") == [[0] * 20 + list(range(1, 12))]
    data = videos.animation(videos.numbered(12), [100] * 11 + [2000])
    assert numbers(data, frames=30, fps="native") == [list(range(11)) + [11] * 19]


def test_frames_that_are_minutes_apart_make_no_frozen_clip():
    data = videos.encoded(videos.numbered(4), 16, times=[0, 120, 240, 360])
    assert refusal(numbers, data, frames=17, fps=16).reason == "no_long_shot"


@pytest.mark.parametrize("placement", ["head", "middle", "chunk"])
@pytest.mark.parametrize(
    ("count", "fps", "length"), [(81, 16, 81), (80, 16, 65), (120, 24, 81), (119, 24, 65), (150, NTSC, 81)]
)
def test_five_seconds_give_81_frames_if_none_is_repeated(count, fps, length, placement):
    data = videos.encoded(videos.numbered(count), fps)
    (taken,) = clips_of(data, render=number, frames=(65, 81), fps=16, clips=placement, cuts="ignore")
    moments = taken.clip.start + np.arange(length) / 16
    assert len(set(taken.frames)) == taken.clip.frames == length
    assert np.abs(moments * float(fps) - taken.frames).max() <= 0.5 + 1e-9
    with opened(data) as video:
        assert take_clip(video, taken.clip, number, lambda _: []).frames == taken.frames


def test_a_header_with_no_or_a_wrong_duration():
    frames = videos.numbered(100)
    live = videos.encoded(frames, 25, "webm", muxing={"live": "1"})
    fragments = videos.encoded(frames, 25, options=SHORT_GOPS, muxing={"movflags": "frag_keyframe+empty_moov"})
    lying = bytearray(videos.encoded(frames, 25, "matroska"))
    struct.pack_into(">d", lying, lying.index(b"\x44\x89\x88") + 3, 900_000.0)
    for data in live, fragments, bytes(lying):
        assert numbers(data, frames=20, fps=25, clips="middle") == [list(range(40, 60))]


@pytest.mark.slow
def test_an_edit_list_hides_frames():
    data = videos.encoded(videos.numbered(150), 25, options={"g": "50"})
    trimmed = videos.ffmpeg(data, "-c", "copy", before=["-ss", "1.2"])
    assert numbers(trimmed, frames=120, fps="native") == [list(range(30, 150))]
    assert numbers(trimmed, (3, None), frames=5, fps="native") == [list(range(105, 110))]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize("copying", [[], ["-copyinkf"]])
@pytest.mark.parametrize("keyframes", [12, 24])
def test_a_copy_that_starts_inside_a_group_of_frames(format, copying, keyframes):
    options = {"x264-params": f"open-gop=1:keyint={keyframes}:scenecut=0:b-adapt=0:bframes=4"}
    copy = videos.ffmpeg(
        videos.encoded(videos.numbered(150), 25, options=options), "-ss", "0.7", "-c", "copy", *copying, format=format
    )
    assert numbers(copy, frames=100, fps="native") == [list(range(24, 124))]


KINDS = {
    "h264": {"options": SHORT_GOPS},
    "open groups": {"options": {"x264-params": "open-gop=1:keyint=12:scenecut=0:b-adapt=0:bframes=4"}},
    "no keyframes": {"options": {"x264-params": "intra-refresh=1:keyint=12"}},
    "hevc": {"codec": "libx265", "options": SHORT_GOPS},
    "mkv": {"format": "matroska", "options": SHORT_GOPS},
    "webm with no index": {"format": "webm", "options": SHORT_GOPS, "muxing": {"live": "1"}},
    "avi": {"format": "avi"},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_seek_gives_the_frames_of_a_plain_decode(kind):
    data = videos.encoded(videos.scene(kind, 150, (96, 64)), 24, **KINDS[kind])
    plain = videos.frames_of(data)
    with opened(data) as video:
        for first in [*np.random.default_rng(0).integers(0, 145, 25), 0, 145, 11, 12, 23]:
            taken = take_clip(video, Clip(first / 24, 5, 24, 24), whole, lambda _: [])
            assert np.array_equal(taken.frames, plain[first : first + 5])


def test_a_seek_that_lands_late_is_made_again(monkeypatch):
    seek = demuxing.Demuxer.seek
    monkeypatch.setattr(demuxing.Demuxer, "seek", lambda self, at: seek(self, at + int(2 / self.stream.time_base)))
    data = videos.encoded(videos.numbered(250), 25, options=SHORT_GOPS)
    assert numbers(data, (6, None), frames=5, fps=25) == [list(range(150, 155))]


@pytest.mark.parametrize("placement", ["head", "middle", "chunk", 3])
def test_a_stored_clip_gives_the_same_bytes_again(placement):
    shots = np.concatenate([videos.scene(seed, length, (50, 38)) for seed, length in enumerate((7, 61, 75))])
    data = videos.encoded(shots, NTSC, options=SHORT_GOPS)
    for taken in clips_of(data, (0.1, None), frames=(5, 9, 21), fps=16, clips=placement):
        clip = Clip(**json.loads(json.dumps(dataclasses.asdict(taken.clip))))
        with opened(data) as video:
            again = take_clip(video, clip, whole, lambda _: [0])
        assert np.array_equal(again.frames, taken.frames)
        assert np.array_equal(again.kept[0].whole(), taken.frames[0])
        assert (again.motion, again.repeated) == (taken.motion, taken.repeated)


class Counting(io.BytesIO):
    count = 0

    def read(self, size=-1):
        self.count += len(data := super().read(size))
        return data


@pytest.mark.slow
@pytest.mark.parametrize(("placement", "kind"), [("head", "h264"), ("middle", "open groups"), ("middle", "mkv")])
def test_little_of_a_long_file_is_read(placement, kind):
    noise = np.random.default_rng(0).integers(0, 32, (1500, 48, 64, 3), np.uint8)
    file = Counting(videos.encoded(noise + videos.scene(0, 1500) // 2, 16, **KINDS[kind]))
    with Video(file, Limits()) as video:
        (taken,) = choose_clips(video, VideoSpec(frames=17, clips=placement), (0, None), whole, lambda _: [])
    assert taken.clip.frames == 17
    assert file.count < len(file.getvalue()) / 4
