"""A frame looks as a player shows it."""

import io

import av
import numpy as np
import pytest
import videos
from clipped import all_frames, clips_of, distance, opened, refusal
from PIL import Image

from wdsprep.media.images.geometry import aligned, choose_crop
from wdsprep.media.images.resize import apply_crop
from wdsprep.media.images.spec import ImageSpec
from wdsprep.media.video.reading import is_video

SCENE = videos.scene(3, 6, (96, 64))


def by_ffmpeg(data, size, *arguments):
    raw = videos.ffmpeg(data, *arguments, "-vsync", "passthrough", "-pix_fmt", "rgb24", format="rawvideo")
    return np.frombuffer(raw, np.uint8).reshape(-1, size[1], size[0], 3)


def first_frame(data):
    with opened(data) as video:
        return next(video.frames())


@pytest.mark.slow
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p", "yuv420p10le"])
@pytest.mark.parametrize("levels", ["tv", "pc"])
@pytest.mark.parametrize("matrix", ["smpte170m", "bt709", "bt2020nc"])
def test_each_matrix_range_and_depth(matrix, levels, pix_fmt):
    converting = ["-vf", f"scale=out_color_matrix={matrix.removesuffix('nc')}:out_range={levels}", "-pix_fmt", pix_fmt]
    lossless = videos.encoded(SCENE, format="mov", codec="png", pix_fmt="rgb24")
    data = videos.ffmpeg(lossless, *converting, "-colorspace", matrix, "-color_range", levels, "-crf", "1")
    assert distance(all_frames(data), by_ffmpeg(data, (96, 64))) < 2
    assert distance(all_frames(data), SCENE) < 3


@pytest.mark.slow
@pytest.mark.parametrize(("size", "matrix"), [((640, 480), "bt601"), ((1280, 720), "bt709")])
def test_an_untagged_video_has_the_matrix_of_its_size(size, matrix):
    data = videos.encoded(videos.scene(1, 2, size))
    assert distance(all_frames(data), by_ffmpeg(data, size, "-vf", f"scale=in_color_matrix={matrix}")) < 1


@pytest.mark.slow
@pytest.mark.parametrize("curve", ["smpte2084", "arib-std-b67", "bt2020-10"])
def test_hdr_and_a_wide_gamut(curve):
    tags = {"color_trc": curve, "color_primaries": "bt2020", "colorspace": "bt2020nc"}
    data = videos.encoded(SCENE // 3 + 80, pix_fmt="yuv444p10le", options=tags)
    mapping = "" if curve == "bt2020-10" else "tonemap=mobius:param=0.5:desat=0:peak=4.926,"
    chain = f"zscale=t=linear:npl=203:agamma=0,format=gbrpf32le,zscale=p=bt709,{mapping}zscale=t=bt709,format=gbrp"
    theirs = by_ffmpeg(data, (96, 64), "-vf", chain)
    assert distance(all_frames(data), theirs) < 2 < distance(videos.frames_of(data), theirs)
    spec = ImageSpec(size=32)
    crop = choose_crop(spec, (96, 64))
    assert distance(first_frame(data).cut(crop, spec), apply_crop(theirs[0, :, 16:80], crop, "bicubic", True)) < 2


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuvj422p"])
@pytest.mark.parametrize(
    ("matrix", "way"),
    [
        ((0, 1, -1, 0), "ROTATE_270"),
        ((0, -1, 1, 0), "ROTATE_90"),
        ((-1, 0, 0, -1), "ROTATE_180"),
        ((-1, 0, 0, 1), "FLIP_LEFT_RIGHT"),
        ((1, 0, 0, -1), "FLIP_TOP_BOTTOM"),
        ((0, 1, 1, 0), "TRANSPOSE"),
        ((0, -1, -1, 0), "TRANSVERSE"),
    ],
)
def test_turned_and_mirrored(matrix, way, pix_fmt):
    data = videos.encoded(SCENE, pix_fmt=pix_fmt, options={"colorspace": "bt709"})
    upright = [Image.fromarray(pixels).transpose(Image.Transpose[way]) for pixels in videos.frames_of(data)]
    assert distance(all_frames(videos.turned(data, *matrix)), np.stack(upright)) < 2


@pytest.mark.parametrize(("aspect", "size"), [("4/3", (128, 64)), ("8/9", (96, 72))])
def test_pixels_that_are_not_square(aspect, size):
    data = videos.encoded(SCENE, options={"aspect": aspect})
    shown = np.array(Image.fromarray(videos.frames_of(data)[0]).resize(size, Image.Resampling.BICUBIC))
    assert distance(first_frame(data).whole(), shown) < 0.5
    assert distance(first_frame(videos.turned(data, 0, -1, 1, 0)).whole(), np.rot90(shown)) < 1


@pytest.mark.parametrize("aspect", ["1", "3/2"])
@pytest.mark.parametrize("resample", ["bicubic", "bilinear", "lanczos", "box"])
@pytest.mark.parametrize("kind", ["center", "resize-center", "random", "stretch", "wide", "adm", "none", "shares"])
def test_a_frame_is_cut_as_a_still_is(kind, resample, aspect):
    frame = first_frame(videos.encoded(SCENE[:1], options={"aspect": aspect}))
    spec = ImageSpec(
        size="32x12" if kind == "wide" else "24x20", crop=kind.replace("shares", "center"), resample=resample
    )
    crop = choose_crop(spec, frame.size, 0.3)
    if kind == "shares":
        main = frame.size[0] * 3, frame.size[1] * 3
        crop = aligned(choose_crop(spec, main), main, frame.size)
    left, top, right, bottom = crop.region
    still = apply_crop(frame.whole()[top:bottom, left:right], crop, resample, exact=True)
    assert distance(frame.cut(crop, spec), still) < (0.1 if aspect == "1" else 1.5)


def test_interlaced_frames_have_no_combs():
    early, late = videos.scene(1, 4, (96, 64)), videos.scene(2, 4, (96, 64))
    woven = early.copy()
    woven[:, 1::2] = late[:, 1::2]
    data = videos.encoded(woven, pix_fmt="yuv444p", options={"x264-params": "interlaced=1:tff=1"})
    assert distance(all_frames(data), early) < 3 < distance(woven, early)


def with_a_change_of_size(size):
    """VP9 states its size in each keyframe."""
    parts = [videos.encoded(videos.scene(1, 10, one), format="webm") for one in ((96, 64), size)]
    with av.open(file := io.BytesIO(), "w", "webm") as joined:
        stream = None
        for number, part in enumerate(parts):
            with av.open(io.BytesIO(part)) as source:
                stream = stream or joined.add_stream_from_template(source.streams[0])
                for packet in filter(lambda packet: packet.size, source.demux()):
                    packet.pts = packet.dts = packet.pts + 625 * number
                    packet.stream = stream
                    joined.mux(packet)
    return file.getvalue()


def test_a_change_of_size_on_the_way():
    frames = all_frames(with_a_change_of_size((48, 32)))
    assert distance(frames[10:], frames[:10]) < 5
    assert refusal(all_frames, with_a_change_of_size((64, 96))).reason == "size_changes"


@pytest.mark.slow
@pytest.mark.parametrize(("default", "size"), [("0", (48, 32)), ("1", (96, 64))])
def test_the_stream_that_a_player_takes(default, size):
    streams = ["-filter_complex", "split=3[a][b][c];[a]scale=48:32[small];[c]scale=300:300,trim=end_frame=1[cover]"]
    streams += [
        "-map",
        "[small]",
        "-map",
        "[b]",
        "-map",
        "[cover]",
        "-c:v:2",
        "png",
        "-disposition:v:2",
        "attached_pic",
    ]
    marks = [f"-disposition:v:{default}", "default", f"-disposition:v:{1 - int(default)}", "0"]
    with opened(videos.ffmpeg(videos.encoded(SCENE), *streams, *marks)) as video:
        assert video.size == size


@pytest.mark.slow
def test_sound_with_a_cover_is_no_video():
    inputs = ["-f", "lavfi", "-i", "sine=d=1"]
    song = videos.ffmpeg(videos.encoded(SCENE[:1]), "-c:v", "png", "-disposition:v", "attached_pic", before=inputs)
    assert refusal(opened, song).detail == "it has no video stream"


def half_clear():
    alpha = np.zeros((*SCENE.shape[:3], 1), np.uint8)
    alpha[:, :, 48:] = 255
    return np.concatenate([SCENE, alpha], -1)


@pytest.mark.parametrize(
    "format", ["GIF", "WEBP", *(pytest.param(one, marks=pytest.mark.slow) for one in ("mov", "webm"))]
)
def test_transparency_shows_the_background(format):
    data = videos.animation(half_clear(), format="WEBP" if format == "WEBP" else "GIF", disposal=2)
    if format.islower():
        codec = ["png"] if format == "mov" else ["libvpx-vp9", "-pix_fmt", "yuva420p", "-crf", "4"]
        data = videos.ffmpeg(data, "-c:v", *codec, format=format)
    spec = ImageSpec(background=(0, 200, 0))
    with opened(data) as video:
        frames = np.stack([frame.whole(spec) for frame in video.frames()])
    assert np.abs(frames[:, :, :44].astype(int) - (0, 200, 0)).max() <= 2
    assert distance(frames[:, :, 52:], SCENE[:, :, 52:]) < 8


@pytest.mark.parametrize("format", ["GIF", "WEBP"])
def test_delays_as_browsers_take_them(format):
    data = videos.animation(videos.numbered(6), [50, 10, 20, 200, 0, 50], format)
    with opened(data) as video:
        assert [frame.time for frame in video.frames()] == [0, 0.05, 0.15, 0.17, 0.37, 0.47]
        assert video.duration == 0.52
    (taken,) = clips_of(data, frames=5, fps=10, cuts="ignore")
    assert [videos.number_of(pixels) for pixels in taken.frames] == [0, 1, 3, 4, 4]


def test_what_is_a_video():
    moving = [videos.encoded(SCENE, format=one) for one in ("mp4", "mov", "matroska", "webm", "avi")]
    moving += [videos.animation(SCENE, format=one) for one in ("GIF", "WEBP")]
    still = [
        b"",
        b"GIF89a",
        b"RIFF\0\0\0\0WAVE",
        b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
        b"#EXTM3U\n",
        b"ffconcat version 1.0",
    ]
    for format in "GIF", "WEBP", "AVIF", "JPEG", "PNG":
        Image.fromarray(SCENE[0]).save(file := io.BytesIO(), format)
        still.append(file.getvalue())
    files = [io.BytesIO(data) for data in moving + still]
    assert list(map(is_video, files)) == [True] * len(moving) + [False] * len(still)
    assert {file.tell() for file in files} == {0}
