import hashlib

import kit
import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter

from wdsprep.remixing.decide import duplicates

MEASURE = {"vae": None, "measure": True}


def scaled(image, share):
    return image.resize((round(image.width * share), round(image.height * share)), Image.LANCZOS)


def source_keys(out):
    return sorted(sample["json"]["source_key"] for sample in kit.samples(out))


def measures_of(encode, folder, files, **fields):
    out = encode(kit.write_files(folder, files), MEASURE | fields)
    return {sample["json"]["source_key"]: sample["measures.json"] for sample in kit.samples(out)}


def test_the_measures_are_what_scipy_gives(photos, encode, tmp_path):
    image = photos[0].resize((128, 96))  # a thumbnail's size, so that no resize comes between
    data = kit.saved(image, "PNG")
    ours, grey = measures_of(encode, tmp_path / "in", {"a.png": data})["a"], np.asarray(image.convert("L"), float)
    assert ours["sha256"] == hashlib.sha256(data).hexdigest()
    assert ours["contrast"] == pytest.approx(grey.std(), rel=0.002)
    assert ours["sharpness"] == pytest.approx(scipy.ndimage.laplace(grey)[1:-1, 1:-1].var(), rel=0.005)
    waves = scipy.fft.dctn(grey)[:16, :16].ravel()
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(ours["phash"]), np.uint8))
    assert (bits != (waves > np.median(waves))).sum() <= 2


def test_measures_do_not_depend_on_the_crop_and_rank_blur_and_haze(photos, encode, tmp_path):
    photo = photos[0]
    images = {
        "sharp": photo,
        "blurred": photo.filter(ImageFilter.GaussianBlur(6)),
        "hazy": photo.point(lambda x: x // 4),
    }
    files = {f"{name}.jpg": kit.saved(image) for name, image in images.items()}
    ours = measures_of(encode, tmp_path / "in", files)
    assert ours == measures_of(encode, tmp_path / "in", files, **{"image.size": 200, "image.crop": "random"})
    assert ours["blurred"]["sharpness"] < ours["sharp"]["sharpness"] / 5
    assert ours["hazy"]["contrast"] == pytest.approx(ours["sharp"]["contrast"] / 4, rel=0.05)


def test_exact_lists_each_duplicate_with_the_sample_that_stayed(web_set, remix):
    out = remix(web_set, dedup="exact")
    assert kit.caption_numbers(out) == list(range(30))
    pairs = [(line["reason"], line["source_key"], line["kept"]["source_key"]) for line in kit.skips(out)]
    assert pairs == [("duplicate", f"p{n + 30}", f"p{n}") for n in range(10)]


def test_near_keeps_the_largest_of_each_photos_copies(photos, encode, remix, tmp_path):
    files = {}
    for n, photo in enumerate(photos):
        files[f"a-half{n}.jpg"] = files[f"b-same{n}.jpg"] = kit.saved(scaled(photo, 0.5), quality=85)
        files[f"c-poor{n}.jpg"] = kit.saved(scaled(photo, 0.9), quality=30)
        files[f"d-full{n}.png"] = kit.saved(photo, "PNG", compress_level=1)
        files[f"e-webp{n}.webp"] = kit.saved(scaled(photo, 0.7), "WEBP", quality=60)
    dataset = encode(kit.write_files(tmp_path / "in", files), MEASURE)
    out = remix(dataset, dedup="near")
    assert source_keys(out) == [f"d-full{n}" for n in range(len(photos))]
    assert all(line["kept"]["source_key"] == f"d-full{line['source_key'][-1]}" for line in kit.skips(out))
    remix(dataset, dedup="exact")
    assert remix.result.skipped == {"duplicate": len(photos)}


def test_flat_and_blank_pictures_join_no_group(encode, remix, tmp_path):
    images = [Image.new("RGB", (200, 200), color) for color in ("white", "black", "red", "#fefefe")]
    for word in ("cat", "cot", "cut"):
        images.append(Image.new("RGB", (200, 200), "white"))
        ImageDraw.Draw(images[-1]).text((90, 90), word, "black")
    ramp = Image.linear_gradient("L")
    images += [ramp, ramp.point(lambda x: x // 2), ramp.point(lambda x: 128 + x // 2)]
    files = {f"{n}.png": kit.saved(image, "PNG") for n, image in enumerate(images)}
    out = remix(encode(kit.write_files(tmp_path / "in", files | {"again.png": files["0.png"]}), MEASURE), dedup="near")
    assert [(line["source_key"], line["kept"]["source_key"]) for line in kit.skips(out)] == [("again", "0")]


def test_small_steps_do_not_chain_different_pictures():
    bits = np.tile(np.arange(256) % 2, (12, 1)).astype(np.uint8)
    for step in range(1, 12):  # each is 12 bits from the one before, in the fastest waves
        bits[step:, 256 - 12 * step : 268 - 12 * step] ^= 1
    files = np.array([b"%d" % n for n in range(12)], "S16")
    twins = duplicates.similar_pictures(files, np.packbits(bits, 1), np.full(12, 50), np.ones(12), lambda _: None)
    assert twins.tolist() == [-1, 0, -1, 2, -1, 4, -1, 6, -1, 8, -1, 10]


def staying_by_brute_force(vectors, cosine, areas):
    unit, staying = vectors / np.linalg.norm(vectors, axis=1, keepdims=True), []
    for number in np.argsort(-areas, kind="stable"):
        if not (unit[staying] @ unit[number] >= cosine).any():
            staying.append(number)
    return sorted(staying)


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), count=st.integers(1, 1500), cosine=st.sampled_from([0.9, 0.97]))
def test_the_index_agrees_with_a_brute_force_search(seed, count, cosine):
    random = np.random.default_rng(seed)
    vectors = random.normal(size=(count, 32))[random.integers(count, size=count)]
    vectors = (vectors + random.normal(0, 0.15, vectors.shape)).astype(np.float32)
    areas = random.integers(1, 50, count)
    twins = duplicates.similar_embeddings(vectors, cosine, areas, lambda _: None)
    assert np.flatnonzero(twins < 0).tolist() == staying_by_brute_force(vectors, cosine, areas)
    assert (areas[twins[twins >= 0]] >= areas[twins >= 0]).all()


@pytest.mark.slow
def test_real_dinov2_features_agree_with_a_brute_force_search(photos, encode, remix, real, tmp_path):
    files = {}
    for n, photo in enumerate(photos):
        cropped = photo.crop((20, 20, photo.width, photo.height))
        for name, image in {"whole": photo, "cropped": cropped, "mirrored": scaled(photo, 0.8).transpose(0)}.items():
            files[f"{name}{n}.jpg"] = kit.saved(image)
    fields = {
        "vae": None,
        "image.size": 224,
        "vision.dino": {"model": real("facebook/dinov2-small"), "outputs": "pooled"},
    }
    dataset = encode(kit.write_files(tmp_path / "in", files), fields)
    records, vectors = kit.stack(dataset, "json"), kit.stack(dataset, "dino_pooled").astype(float)
    areas = np.array([record["width"] * record["height"] for record in records])
    for cosine in (0.8, 0.95):
        expected = sorted(records[n]["source_key"] for n in staying_by_brute_force(vectors, cosine, areas))
        assert source_keys(remix(dataset, dedup=f"dino_pooled:{cosine}")) == expected
        assert len(photos) <= len(expected) < len(files)


def test_a_set_without_measures_is_told_how_to_get_them(encode, cli, tmp_path):
    dataset = encode(kit.write_tars(tmp_path / "in", 1, 2))
    assert "--set measure=true" in cli("remix", dataset, "--out", tmp_path / "x", "--dedup", "near", status=2).err
    cli("remix", dataset, "--out", tmp_path / "exact", "--dedup", "exact")
    cli("encode", dataset, "--out", tmp_path / "measured", "--set", "measure=true")
    cli("remix", tmp_path / "measured", "--out", tmp_path / "x", "--dedup", "near")
    assert kit.stack(tmp_path / "x").tolist() == kit.stack(dataset).tolist()
