"""Duplicates, splits and takedowns go by all of a sample's pictures."""

import hashlib
import json

import kit
import numpy as np
import pytest
import scipy.sparse.csgraph
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageDraw

from wdsprep.media.images.color import srgb_transform
from wdsprep.remixing.decide.splitting import common_lots

MEASURE = {"vae": None, "measure": True}
PAIRS = MEASURE | {"views.control": {"file": "source.png", "store": "pixels", "optional": True}}


def png(seed, size=(96, 96)):
    """A picture with enough detail for a perceptual hash."""
    coarse = np.random.default_rng(seed).integers(0, 256, (20, 20, 3), np.uint8)
    return kit.saved(Image.fromarray(coarse).resize(size, Image.BICUBIC), "PNG")


def write_pairs(folder, pairs):
    """Each name has the files of its target and its control. The control may be None."""
    files = {f"{name}.png": target for name, (target, _) in pairs.items()}
    return kit.write_files(folder, files | {f"{name}.source.png": x for name, (_, x) in pairs.items() if x})


def names(*outs):
    return {sample["json"]["source_key"] for out in outs for sample in kit.samples(out)}


def sides(out):
    return {name: side for side in ("train", "val") for name in names(out / side)}


@pytest.fixture
def edits(encode, tmp_path):
    pairs = {
        "a": (png(0), png(1)),
        "b-same-target": (png(0), png(2)),
        "c-same-control": (png(3), png(1)),
        "d-reversed": (png(1), png(0)),
        "e-alone": (png(0), None),
        "f-alone-again": (png(0), None),
        "g-again": (png(0), png(1)),
        "h-smaller": (png(0, (80, 80)), png(1, (80, 80))),
        "i-other": (png(4), png(5)),
    }
    return encode(write_pairs(tmp_path / "in", pairs), PAIRS)


@pytest.mark.parametrize("is_anonymous", [False, True])
def test_samples_are_duplicates_only_if_all_their_pictures_are(edits, remix, is_anonymous):
    name_of = {sample["key"]: sample["json"]["source_key"][0] for sample in kit.samples(edits)}
    dataset = remix(edits, anonymous=True) if is_anonymous else edits
    for dedup, expected in {"exact": {"f": "e", "g": "a"}, "near": {"f": "e", "g": "a", "h": "a"}}.items():
        skips = kit.skips(remix(dataset, dedup=dedup))
        assert {name_of[line["key"]]: name_of[line["kept"]["key"]] for line in skips} == expected


def test_a_takedown_finds_a_picture_that_is_another_samples_control(edits, remix, tmp_path):
    listed = kit.write(tmp_path / "list.txt", "d-reversed")
    others = {"b-same-target", "e-alone", "f-alone-again", "i-other"}
    assert names(remix(edits, drop=listed)) == others | {"h-smaller"}
    assert names(remix(edits, drop=listed, dedup="near")) == others - {"f-alone-again"}


def test_a_mask_tells_samples_apart_but_does_not_tie_them_together(encode, remix, tmp_path):
    left, right = (kit.saved(Image.linear_gradient("L").rotate(turn), "PNG") for turn in (90, 270))
    files = {f"{n}.png": png(n % 10) for n in range(14)}
    files |= {f"{n}-mask.png": right if n == 10 else left for n in range(12)}
    fields = {"measure": True, "views.mask": {"file": "-mask.png", "store": "weights"}}
    dataset = encode(kit.write_files(tmp_path / "in", files), fields)
    for dedup in ("exact", "near"):
        assert [line["source_key"] for line in kit.skips(remix(dataset, dedup=dedup))] == ["11"]
    assert len(names(remix(dataset, split={"val": 6}) / "val")) == 6


def test_near_keeps_each_colour_of_one_product(encode, remix, tmp_path):
    files = {}
    for color in ("#c82828", "#28a03c", "#2846c8", "#5a5a5a"):
        shirt = Image.new("RGB", (256, 256), "white")
        outline = [(70, 31), (181, 38), (243, 90), (200, 118), (188, 230), (61, 222), (66, 111), (17, 95)]
        ImageDraw.Draw(shirt).polygon(outline, color)
        files[f"{color[1:]}.png"] = kit.saved(shirt, "PNG")
        files[f"{color[1:]}-copy.jpg"] = kit.saved(shirt.resize((200, 200), Image.LANCZOS), quality=90)
    dataset = encode(kit.write_files(tmp_path / "in", files), MEASURE)
    assert names(remix(dataset, dedup="near")) == {"c82828", "28a03c", "2846c8", "5a5a5a"}


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_near_finds_a_copy_that_lost_its_colour_profile_and_one_that_was_converted(
    photos, encode, remix, tmp_path, kind
):
    photo = next(x for x in photos if srgb_transform(x.info.get("icc_profile", b""), "RGB"))
    profile = photo.info["icc_profile"]
    small = photo.resize((photo.width // 2, photo.height // 2), Image.LANCZOS)
    converted = ImageCms.applyTransform(small, srgb_transform(profile, "RGB"))
    files = {
        f"original.{kind.lower()}": kit.saved(photo, kind, icc_profile=profile),
        "stripped.jpg": kit.saved(small),
        "converted.jpg": kit.saved(converted),
    }
    assert names(remix(encode(kit.write_files(tmp_path / "in", files), MEASURE), dedup="near")) == {"original"}


def test_samples_that_share_any_picture_go_to_one_side(encode, remix, tmp_path):
    pairs = {}
    for photo in range(12):  # two edits of it, and a further edit of the second one's result
        source, first, second, third = (png(4 * photo + step, (32, 32)) for step in range(4))
        pairs |= {f"{photo}-a": (first, source), f"{photo}-b": (second, source), f"{photo}-c": (third, second)}
    dataset = encode(write_pairs(tmp_path / "in", pairs), PAIRS | {"measure": False})
    for size in (0.4, 10):
        side_of = sides(remix(dataset, split={"val": size}))
        assert len({(name.partition("-")[0], side) for name, side in side_of.items()}) == 12
    assert list(side_of.values()).count("val") == 9
    hidden = remix(remix(dataset, anonymous=True), split={"val": 10})
    assert [sample["key"] for sample in kit.samples(hidden / "val")] == [
        sample["key"] for sample in kit.samples(dataset) if side_of[sample["json"]["source_key"]] == "val"
    ]


def test_a_measured_pictures_rescaled_copy_goes_to_its_side(encode, remix, tmp_path):
    files = {f"{n}-{side}.png": png(n, (side, side)) for n in range(12) for side in (80, 96)}
    dataset = encode(kit.write_files(tmp_path / "in", files), MEASURE)

    def count_places(**options):
        side_of = sides(remix(dataset, split={"val": 0.5}, **options))
        return len({(name.partition("-")[0], side) for name, side in side_of.items()})

    assert count_places() == 12 < count_places(split_by="sha256")


def test_an_anonymous_dataset_tells_no_files_hash(edits, remix):
    stored = kit.everything_in(remix(edits, anonymous=True, dedup="exact"))
    hashes = [hashlib.sha256(png(seed)).hexdigest().encode() for seed in range(6)]
    assert all(x in kit.everything_in(edits) and x not in stored for x in hashes)


def test_one_reference_for_all_samples_stops_a_split_with_the_flag_that_goes_on(encode, cli, tmp_path):
    dataset = encode(write_pairs(tmp_path / "in", {n: (png(n), png(99)) for n in range(6)}), PAIRS)
    call = "remix", dataset, "--out", tmp_path / "sets", "--split", "val=2"
    assert "--split-by sha256" in cli(*call, status=2).err
    cli(*call, "--split-by", "sha256")
    assert len(names(tmp_path / "sets/val")) == 2


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 60), st.integers(0, 60), st.integers(0, 60)), min_size=1, max_size=25))
def test_the_groups_are_the_connected_components_that_scipy_finds(rows):
    share_a_lot = np.array([[bool(set(one) & set(other) - {0}) for other in rows] for one in rows])
    expected, ours = scipy.sparse.csgraph.connected_components(share_a_lot)[1], common_lots(np.array(rows, np.uint64))
    assert len(set(zip(expected, ours.tolist(), strict=True))) == len(set(expected)) == len(set(ours.tolist()))


def test_split_by_keeps_a_fields_samples_and_their_pictures_together(encode, remix, cli, tmp_path):
    files = {f"{n}.jpg": kit.jpeg(n % 39) for n in range(40)}  # the first and the last owner share a picture
    files |= {f"{n}.json": json.dumps({"owner": f"owner {n // 4}"}) for n in range(40)}
    dataset = encode(kit.write_files(tmp_path / "in", files), {"vae": None, "measure": True})
    table = kit.write(tmp_path / "shoots.csv", "key,shoot\n" + "".join(f"{n},owner {n // 4}\n" for n in range(40)))
    side_of = sides(remix(dataset, split={"val": 0.5}, split_by="owner"))
    assert len({(int(name) // 4 % 9, side) for name, side in side_of.items()}) == 9
    assert sides(remix(dataset, split={"val": 0.5}, split_by="shoot", join=table, join_on="key")) == side_of

    call = "remix", dataset, "--out", tmp_path / "sets", "--split-by", "onwer"
    assert "needs a field and a split" in cli(*call, status=2).err
    assert "has that field; name one of owner" in cli(*call, "--split", "val=4", status=2).err


def test_a_control_that_is_added_later_counts_too(encode, remix, tmp_path):
    pairs = {"a": (png(0), png(1)), "b": (png(0), png(2)), "c": (png(0, (80, 80)), png(2, (80, 80)))}
    plain = encode(write_pairs(tmp_path / "in", {name: (x, None) for name, (x, _) in pairs.items()}), MEASURE)
    kit.write_files(tmp_path / "in", {f"{name}.source.png": control for name, (_, control) in pairs.items()})
    assert names(remix(plain, dedup="near")) == {"a"}
    assert names(remix(encode(plain, PAIRS), dedup="near")) == {"a", "b"}
