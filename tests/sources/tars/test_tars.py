import io
import json
import os
import tarfile

import kit
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from wdsprep import UsageError
from wdsprep.limits import Limits
from wdsprep.sources.arranging import companions
from wdsprep.sources.base import Context
from wdsprep.sources.spec import SourceSpec
from wdsprep.sources.tars import source as tars

both_ways = pytest.mark.parametrize("mode", ["w", "w:gz"], ids=["indexed", "streamed"])
NO_VAE = {"vae": "none"}


def paired(out):
    return [(s["json"]["source_key"], s["txt"]) for s in kit.samples(out)]


@both_ways
def test_members_that_are_not_adjacent(tmp_path, encode, mode):
    files = {f"{i}.jpg": kit.jpeg(i) for i in range(20)} | {f"{i}.txt": f"caption {i}" for i in range(20)}
    source = kit.write_tar(tmp_path / "a.tar", files, mode)
    assert kit.captions(encode(source)) == kit.numbered(range(20))
    assert kit.captions(encode(source, {"limit": 3})) == kit.numbered(range(3))


@both_ways
def test_awkward_names_are_paired(tmp_path, encode, mode):
    image = kit.jpeg(0)
    files = {
        **{"./a.jpg": image, "a.txt": "1", "d.0/a.JPG": image, "d.0/a.TXT": "2"},
        **{"v1.2.jpeg": image, "v1.2.txt": "3", "v1.3.jpg": image, "b.input.jpg": image, "b.txt": "4"},
        **{"c.webp": kit.saved(kit.picture(1), "WEBP"), "c.caption": "5"},
        **{"e.avif": kit.saved(kit.picture(1), "AVIF"), "e.json": '{"caption": "6"}'},
        **{
            "f.jpg": kit.saved(kit.picture(1), "PNG"),
            "f.jpg.txt": "7",
            "\udcff.jpg": image,
            "\udcff.txt": "8",
        },
        **{"._a.jpg": b"x", ".DS_Store": b"x", "__MACOSX/g.jpg": b"x", "d.0/Thumbs.db": b"x"},
    }
    out = encode(kit.write_tar(tmp_path / "a.tar", files, mode), NO_VAE)
    keys = ["a", "d.0/a", "v1.2", "v1.3", "b.input", "c", "e", "f", "\\xff"]
    assert paired(out) == list(zip(keys, ["1", "2", "3", "", "4", "5", "6", "7", "8"], strict=True))
    assert kit.skips(out) == []


@given(st.sets(st.sampled_from(["a", "a.1", "a.2", "a.1.x", "b", "d.0/a", "d.0/a.1"]), min_size=1), st.randoms())
def test_each_image_gets_its_own_sidecars_in_any_order(stems, random):
    names = [f"{stem}.{suffix}" for stem in sorted(stems) for suffix in ("jpg", "txt", "json")]
    random.shuffle(names)
    groups = companions.pair(names, Context(SourceSpec(), Limits()))
    assert [names[group.first] for group in groups] == [name for name in names if name.endswith(".jpg")]
    for group in groups:
        assert {s: names[at] for s, at in group.sidecars.items()} == {s: f"{group.key}.{s}" for s in ("txt", "json")}


@both_ways
def test_a_name_that_is_used_twice_is_never_paired_by_guess(tmp_path, encode, mode):
    image = kit.jpeg(0)
    files = [("a.jpg", image), ("a.txt", "1"), ("b.jpg", image), ("b.txt", "2")]
    files += [("a.jpg", image), ("a.txt", "3"), ("b.jpg", image), ("lone.txt", "4")]
    out = encode(kit.write_tar(tmp_path / "a.tar", files, mode), NO_VAE)
    assert paired(out) == [("a", "1"), ("a", "3")]
    assert kit.manifest(out)["skipped"] == {"ambiguous_members": 2, "no_image": 1}


@both_ways
def test_links(tmp_path, encode, mode):
    with tarfile.open(tmp_path / "a.tar", mode) as tar:
        info = tarfile.TarInfo("a.jpg")
        info.size = len(kit.jpeg(0))
        tar.addfile(info, io.BytesIO(kit.jpeg(0)))
        for name, kind, target in [
            ("b", b"1", "a.jpg"),
            ("d/c", b"2", "../a.jpg"),
            ("e", b"2", "/elsewhere.jpg"),
        ]:
            info = tarfile.TarInfo(f"{name}.jpg")
            info.type, info.linkname = kind, target
            tar.addfile(info)
    out = encode(tmp_path / "a.tar", NO_VAE)
    assert [s["json"]["source_key"] for s in kit.samples(out)] == ["a", "b", "d/c"]
    assert kit.manifest(out)["skipped"] == {"broken_link": 1}


def test_compression_is_told_by_content(tmp_path, encode):
    for number, mode in enumerate(["w:gz", "w:bz2", "w:xz"]):
        kit.write_tar(tmp_path / "in" / f"{number}.tar", kit.pairs([number]), mode)
    kit.write(tmp_path / "in" / "3.tar.zst", zstandard.compress(kit.tar_bytes(kit.pairs([3]))))
    assert kit.captions(encode(tmp_path / "in", NO_VAE)) == kit.numbered(range(4))


def test_path_glob_range_and_folder_agree(tmp_path, encode):
    folder = kit.write_tars(tmp_path / "mes données [1]; $(x)", 3, 2)
    kit.write(folder / "000_stats.json", "{}")  # what img2dataset leaves beside its tars
    kit.write(folder / "000.parquet", "PAR1")
    expected = kit.digests(encode(sorted(folder.glob("*.tar"))))
    assert len(expected) == 3
    for source in (folder, f"{tmp_path}/mes*/*.tar", f"{folder}/{{000..002}}.tar"):
        assert kit.digests(encode(source)) == expected


def test_equal_keys_and_names_stay_distinct_and_a_repeat_counts_once(tmp_path, cli, small):
    x, y = (kit.write_tar(tmp_path / name / "0.tar", {"a.jpg": kit.jpeg(0), "a.txt": name}) for name in "xy")
    assert "named twice" in cli("encode", x, y, x, "--out", tmp_path / "out", *small).err
    assert kit.captions(tmp_path / "out") == ["x", "y"]


@both_ways
@pytest.mark.parametrize("cut", ["in a member", "between members", "in a header"])
def test_a_cut_tar_fails_alone_until_repaired_or_accepted(tmp_path, encode, mode, cut):
    import zlib

    folder = kit.write_tars(tmp_path / "in", 3, 4)
    whole = (folder / "001.tar").read_bytes()
    with tarfile.open(folder / "001.tar") as tar:
        member = tar.getmember("00006.txt")
    data = whole[: member.offset + {"in a member": 515, "between members": 0, "in a header": 100}[cut]]
    if mode == "w:gz":
        packer = zlib.compressobj(wbits=31)
        data = packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH)
    kit.write(folder / "001.tar", data)

    out = encode(folder, NO_VAE, complete=False)
    assert list(encode.result.failures) == [str(folder / "001.tar")]
    assert "cut off" in encode.result.failures[str(folder / "001.tar")]
    assert kit.captions(out) == kit.numbered([0, 1, 2, 3, 8, 9, 10, 11])
    assert not (out / "manifest.json").exists()

    encode(folder, NO_VAE, out, accept_damaged=True)
    assert kit.captions(out) == kit.numbered([0, 1, 2, 3, 4, 5, 8, 9, 10, 11])
    assert [entry["samples_kept"] for entry in kit.manifest(out)["damaged"]] == [2]

    kit.write(folder / "001.tar", whole)
    assert kit.captions(encode(folder, NO_VAE, out)) == kit.numbered(range(12))
    assert kit.manifest(out)["damaged"] == []


def test_captions_as_editors_save_them(tmp_path, encode):
    text = "it’s a café"
    forms = [text.encode(codec) for codec in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")]
    files = {n: x for i, data in enumerate(forms) for n, x in ((f"{i}.jpg", kit.jpeg(i)), (f"{i}.txt", data))}
    assert kit.captions(encode(kit.write_tar(tmp_path / "a.tar", files), NO_VAE)) == [text] * 5


def test_a_field_chooses_the_caption_and_metadata_is_kept_whole(tmp_path, encode):
    meta = '{"url": "https://example.com/a", "llm": {"short": "chosen"}, "score": 1.50}'
    source = kit.write_tar(tmp_path / "a.tar", {"a.jpg": kit.jpeg(0), "a.txt": "alt", "a.json": meta, "a.cls": "7\n"})
    (sample,) = kit.samples(encode(source, {"source.caption": "llm.short"}))
    assert (sample["txt"], sample["cls"], sample["json"]["meta"]) == ("chosen", 7, meta)
    assert sample["json"]["url"] == json.loads(meta)["url"]
    with pytest.raises(UsageError, match=r"no captions in nope.*\.txt.*llm"):
        encode(source, {"source.caption": "nope"})


def test_a_large_tar_is_sliced_between_samples(tmp_path, encode, monkeypatch):
    monkeypatch.setattr(tars, "SLICE_BYTES", 10_000)
    source = kit.write_tar(tmp_path / "a.tar", kit.pairs(range(30)))
    out = encode(source, NO_VAE)
    assert kit.captions(out) == kit.numbered(range(30))
    assert len(kit.digests(out)) > 5
    times = kit.receipt_times(out)
    assert kit.receipt_times(encode(source, NO_VAE, out)) == times


def test_nothing_to_read_is_an_early_error_that_says_what_is_there(tmp_path, encode):
    source = kit.write_tar(tmp_path / "in" / "a.tar", {"a.npy": b"1", "b.npy": b"2"})
    with pytest.raises(UsageError, match="no_image.*a.npy"):
        encode(source, out=tmp_path / "out")
    with pytest.raises(UsageError, match="nothing matches.*holds a.tar"):
        encode(f"{tmp_path}/in/*.tgz", out=tmp_path / "out")
    assert not os.path.exists(tmp_path / "out")


@both_ways
def test_an_unfinished_download_that_ends_in_zeros_is_not_whole(tmp_path, encode, mode):
    import gzip

    whole = kit.tar_bytes(kit.pairs(range(4)))
    data = whole[: whole.index(b"caption 2") + 4].ljust(2**21, b"\0")
    source = kit.write(tmp_path / "a.tar", gzip.compress(data) if mode == "w:gz" else data)
    encode(source, NO_VAE, complete=False)
    assert "only zeros" in encode.result.failures[str(source)]
    assert kit.captions(encode(source, NO_VAE, accept_damaged=True)) == kit.numbered([0, 1])


@pytest.mark.parametrize("header", [b"00008.txt", b"00008.tXt"])
def test_bytes_that_fail_their_checksum_are_never_accepted(tmp_path, encode, header):
    import gzip

    folder = kit.write_tars(tmp_path / "in", 1, 2)
    packed = gzip.compress(kit.tar_bytes(kit.pairs(range(2, 12))), 0)
    kit.write(folder / "001.tar", packed.replace(b"caption 3", b"captiom 3").replace(b"00008.txt", header))
    kit.write(folder / "002.tar", gzip.compress(kit.tar_bytes(kit.pairs([20, 21]))) + b"\n")
    out = encode(folder, NO_VAE, accept_damaged=True, batch_size=2)
    assert kit.captions(out) == kit.numbered([0, 1, 20, 21])
    assert [entry["samples_kept"] for entry in kit.manifest(out)["damaged"]] == [0, 2]


def test_a_label_is_taken_from_the_named_field(tmp_path, encode):
    files = {f"{n}.jpg": kit.jpeg(n) for n in range(3)} | {"0.cls": "9"}
    files |= {f"{n}.json": json.dumps({"tags": {"kind": kind}}) for n, kind in enumerate([4, [3, 7], None])}
    source = kit.write_tar(tmp_path / "a.tar", files)
    assert [sample["cls"] for sample in kit.samples(encode(source, NO_VAE | {"source.label": "tags.kind"}))] == [4, -1]
    assert encode.result.skipped == {"bad_label": 1}
    with pytest.raises(UsageError, match="no label in tags.knid"):
        encode(source, NO_VAE | {"source.label": "tags.knid"})
