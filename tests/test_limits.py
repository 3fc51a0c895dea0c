"""Past a limit, the refusal is cheap: these run with little memory to spare."""

import ctypes
import gzip
import json
import multiprocessing
import resource
import struct
import tarfile
import zlib

import clipped
import kit
import psutil
import pytest
import videos

import wdsprep
from stress import fuzz
from wdsprep.storage import tar

NO_VAE = {"vae": "none"}
SPARE = 400 * 2**20
HUGE = 2**30


def capped(job):
    """What `job` returns, or its UsageError's text, from a process that may grow by only SPARE bytes."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run():
        cap = psutil.Process().memory_info().data + SPARE
        # Use up the freed heap that malloc kept from earlier tests: it would come on top of SPARE.
        resource.setrlimit(resource.RLIMIT_DATA, (cap - SPARE + 2**24, cap))
        malloc = ctypes.CDLL(None).malloc
        malloc.restype = ctypes.c_void_p
        for _ in range(1000):
            if not malloc(ctypes.c_size_t(2**26)):
                break
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        with pytest.raises(MemoryError):
            bytearray(HUGE)
        try:
            theirs.send(job())
        except wdsprep.UsageError as error:
            theirs.send(str(error))

    process = context.Process(target=run)
    process.start()
    process.join(200)
    assert process.exitcode == 0
    return ours.recv()


def zeros_gzipped(size):
    return gzip.compress(bytes(2**24)) * (size // 2**24)


def png_claiming(side):
    data = bytearray(kit.saved(kit.picture(0), "PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "folder", "zip"])
def test_each_limit_skips_only_its_sample(tmp_path, encode, kind):
    files = kit.pairs([0]) | {"b.png": png_claiming(60_000), "c.jpg": kit.jpeg(0), "c.txt": "x" * 100_001}
    files |= {"d.jpg": kit.jpeg(0), "d.json": "[" * 100_000}
    source = tmp_path / f"in.{kind}"
    if kind == "folder":
        with open(kit.write_files(source, files) / "e.jpg", "wb") as file:
            file.truncate(HUGE)
    elif kind == "zip":
        data = kit.zip_bytes(files | {"e.jpg": bytes(123_456)})
        kit.write(source, data.replace(struct.pack("<I", 123_456), struct.pack("<I", HUGE)))
    elif kind == "tar":
        with open(kit.write(source, tar.header(b"e.jpg", HUGE)), "r+b") as file:
            file.seek(512 + HUGE)
            file.write(kit.tar_bytes(files))
    else:
        kit.write(
            source,
            gzip.compress(tar.header(b"e.jpg", HUGE)) + zeros_gzipped(HUGE) + gzip.compress(kit.tar_bytes(files)),
        )
    out = capped(lambda: encode(source, NO_VAE, workers=1))
    assert kit.captions(out) == ["caption 0"]
    limits = {skip["key"]: skip["detail"].split("limits.")[1].split()[0] for skip in kit.skips(out)}
    assert limits == {"b": "pixels", "c": "caption_chars", "d": "json_depth", "e": "member_bytes"}


def test_a_decompression_bomb_fails_its_unit(tmp_path, encode):
    member = tarfile.TarInfo("a.jpg")
    member.size = HUGE
    source = kit.write(tmp_path / "a.tar.gz", gzip.compress(member.tobuf()) + zeros_gzipped(HUGE))
    failures = capped(
        lambda: (
            (encode(source, NO_VAE | {"limits.decompressed_bytes": 2**24}, complete=False), encode.result)[1].failures
        )
    )
    assert "limits.decompressed_bytes" in failures[str(source)]


@pytest.mark.parametrize(
    "source",
    ["{0..99999999999}.tar", "{1..9999}{1..9999}.tar", "{a..a{1..9999}{1..9999}}", "pipe:cat {0..99999999999}.tar"],
)
def test_a_brace_bomb_is_refused(encode, source):
    assert "limits.expansion" in capped(lambda: encode(source))


def test_a_table_of_one_endless_line_is_refused(tmp_path, encode):
    assert "limits.member_bytes" in capped(
        lambda: encode(kit.write(tmp_path / "a.csv.gz", gzip.compress(b"x" * 2**24) * 64))
    )


def test_a_recipe_of_nested_aliases_is_refused(tmp_path, encode):
    lines = ["a0: &a0 [x, x]", *(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 60)), "image: {size: *a59}"]
    assert "recipe field" in capped(lambda: encode(tmp_path, recipe=kit.write(tmp_path / "r.yaml", "\n".join(lines))))


def test_limits_can_be_raised(tmp_path, encode):
    files = {"a.jpg": kit.jpeg(0), "a.txt": "x" * 100_001, "a.json": json.dumps({"a": "[" * 99, "b": [[[1]]]})}
    source = kit.write_tar(tmp_path / "a.tar", files)
    assert len(kit.captions(encode(source, {"limits.caption_chars": 200_000, "limits.json_depth": 4}))[0]) == 100_001


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "zip"])
def test_a_members_name_never_places_a_file_and_nothing_is_unpickled(tmp_path, encode, kind):
    pickle = f"cos\nmkdir\n(V{tmp_path}/unpickled\ntR.".encode()
    files = {"../../escaped.jpg": kit.jpeg(0), f"{tmp_path}/rooted.jpg": kit.jpeg(1), "a.jpg": kit.jpeg(2)}
    files |= {"z.jpg": kit.jpeg(3), "a.pyd": pickle, "a.pth": pickle, "a.pkl": pickle}
    data = kit.zip_bytes(files) if kind == "zip" else kit.tar_bytes(files, "w:gz" if kind == "tar.gz" else "w")
    out = encode(kit.write(tmp_path / f"a/b/in.{kind}", data), NO_VAE, tmp_path / "a/b/out")
    assert kit.manifest(out)["samples"] == 4
    assert {path.name for path in tmp_path.rglob("*") if out not in path.parents} == {"a", "b", f"in.{kind}", "out"}


@pytest.mark.slow
def test_a_job_that_skips_nearly_everything_stops_early(tmp_path, encode):
    kit.write_tar(tmp_path / "in/000.tar", kit.pairs([0]))
    for number in range(1, 200):
        kit.write_tar(tmp_path / f"in/{number:03d}.tar", {f"{n}.jpg": b"<html>" for n in range(100)})
    with pytest.raises(wdsprep.UsageError, match="skipped as unreadable_image .such as .*<html>.*limits.skipped=1"):
        encode(tmp_path / "in", NO_VAE, tmp_path / "out", workers=1)
    assert len(kit.receipt_times(tmp_path / "out")) < 25  # three units tell, and the writer may be some behind
    assert kit.captions(encode(tmp_path / "in", NO_VAE | {"limits.skipped": 1}, tmp_path / "out")) == ["caption 0"]


def test_a_run_that_writes_no_sample_never_exits_0(tmp_path, cli, small):
    source = kit.write_tars(tmp_path / "in", 2, 2)
    assert (
        "too_small"
        in cli("encode", source, "--out", tmp_path / "a", *small, "--set", "filter.min_side=999", status=2).err
    )
    assert (
        "no samples"
        in cli("encode", kit.write_tar(tmp_path / "empty.tar", {}), "--out", tmp_path / "b", *small, status=2).err
    )
    cli("encode", kit.write(tmp_path / "cut.tar", b"x"), "--out", tmp_path / "c", *small, "--accept-damaged", status=2)


def patched(data, marker, offset, new):
    place = data.index(marker) + offset
    return data[:place] + new + data[place + len(new) :]


def test_videos_that_claim_too_much_are_refused_cheaply():
    mp4, frames = videos.mp4(0), videos.scene(0, 4)
    gif, webp, vp9 = (
        videos.animation(frames),
        videos.animation(frames, format="WEBP"),
        videos.encoded(frames, format="webm"),
    )
    bombs = [
        ("too_many_frames", patched(mp4, b"stsz", 8, struct.pack(">II", 1, 170_000_000))),
        ("too_many_frames", videos.encoded(frames, 1, "matroska", times=[0, 1, 2, 10**6], options={"bf": "0"})),
        ("too_many_pixels", patched(mp4, b"avc1\0", 28, struct.pack(">HH", 16_000, 16_000))),
        ("too_many_pixels", patched(gif, b"GIF8", 6, b"\xff" * 4)),
        ("too_many_pixels", patched(webp, b"VP8X", 12, b"\xff\x3f\0" * 2)),
        # Only the keyframe states this size, of 16,000 x 16,000. The container's is small.
        ("damaged_video", patched(vp9, b"\x49\x83\x42", 3, bytes.fromhex("03e7f3e7f0"))),
    ]
    clipped.clips_of(mp4, frames=5)  # the imports are made before the cap

    def reasons():
        return [clipped.refusal(clipped.clips_of, data, frames=5, fps=16).reason for _, data in bombs]

    assert capped(reasons) == [reason for reason, _ in bombs]


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_fuzzed_input_raises_only_our_own_errors(target):
    assert fuzz.fuzz(target, 0, lambda count: count <= 300) == 300
