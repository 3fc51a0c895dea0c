"""What default settings would get wrong or lose is made right, or the run stops and names the way on."""

import kit
import pytest

from wdsprep import UsageError

NO_VAE = {"vae": "none"}
LATE = {"captions": {"b.txt": "a dog"}, "labels": {"b.cls": "1"}}


def tar(path, number, more=None):
    return kit.write(path, kit.tar_bytes({"b.jpg": kit.jpeg(number)} | (more or {})))


@pytest.mark.parametrize("what", LATE)
def test_what_only_later_samples_have_is_not_dropped_unasked(tmp_path, encode, what):
    tars = [tar(tmp_path / f"{n}.tar", n, LATE[what] if n == 1 else None) for n in range(5)]
    out, field = tmp_path / "out", f"source.store_{what}"
    with pytest.raises(UsageError, match=rf"1\.tar has {what}.*{field}=true.*{field}=false"):
        encode(tars, NO_VAE, out)
    with pytest.raises(UsageError, match="recipe"):
        encode(tars, NO_VAE | {field: True}, out)
    assert len(kit.samples(encode(tars, NO_VAE | {field: False}, out))) == 5
    stored = kit.samples(encode(tars, NO_VAE | {field: True}))
    member, expected = ("txt", "a dog") if what == "captions" else ("cls", 1)
    assert stored[1][member] == expected


def test_a_source_with_captions_is_not_added_to_a_dataset_without(tmp_path, encode):
    bare = kit.write_files(tmp_path / "bare", {"a.jpg": kit.jpeg(0)})
    described = kit.write_files(tmp_path / "described", {"b.jpg": kit.jpeg(1), "b.txt": "a dog"})
    out = encode(bare, NO_VAE)
    with pytest.raises(UsageError, match=r"have captions.*--update.*source\.store_captions=false"):
        encode(described, NO_VAE, out)
    assert len(kit.samples(out)) == 1
    assert sorted(kit.captions(encode([bare, described], NO_VAE, out, update=True))) == ["", "a dog"]
    with pytest.raises(UsageError, match="recipe"):  # now they are stored
        encode([bare, described], NO_VAE | {"source.store_captions": False}, out)


def test_a_namesake_with_other_pictures_is_added(tmp_path, encode):
    out = encode(tar(tmp_path / "a/0.tar", 0), NO_VAE)
    assert len(kit.samples(encode(tar(tmp_path / "b/0.tar", 1), NO_VAE, out))) == 2


@pytest.mark.slow
def test_a_namesake_that_cannot_be_compared_is_not_added_unasked(tmp_path, encode, site):
    first = kit.write(tmp_path / "a/urls.txt", site.add("0.jpg", kit.jpeg(0)))
    other = kit.write(tmp_path / "b/urls.txt", site.add("other.jpg", kit.jpeg(1)))
    fields = NO_VAE | {"source.download.private_hosts": True}
    out = encode(first, fields)
    with pytest.raises(UsageError, match=r"b/urls\.txt may be a copy of .*a/urls\.txt.*--missing keep"):
        encode(other, fields, out)
    assert len(kit.samples(encode(other, fields, out, missing="keep"))) == 2


@pytest.mark.parametrize(
    ("size", "buckets", "shape"),
    [(64, True, "80x48"), (128, True, "160x96"), (256, True, "320x192"), (128, {"step": 64}, "128x128")],
)
def test_buckets_of_a_small_size_fit_a_usual_photo(tmp_path, encode, size, buckets, shape):
    source = kit.write_files(tmp_path / "in", {"a.jpg": kit.jpeg(0, (450, 300))})
    out = encode(source, NO_VAE | {"image.size": size, "image.buckets": buckets})
    assert list(kit.manifest(out)["buckets"]) == [shape]
