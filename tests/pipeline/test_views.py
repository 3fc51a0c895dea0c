"""More pictures of a sample: other sizes, other files, and masks."""

import io

import kit
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from wdsprep import UsageError
from wdsprep.errors import Rejected
from wdsprep.limits import Limits
from wdsprep.media.images.decode import read_header
from wdsprep.media.images.geometry import aligned, chance_of, choose_crop, has_same_shape
from wdsprep.media.images.resize import apply_crop
from wdsprep.media.images.spec import ImageSpec
from wdsprep.media.images.weights import mask_of_file

MEAN = {"vae.latent": "mean", "vae.store": "float32"}
SIZES = [(96, 64), (64, 120), (80, 80), (130, 50)]


def png(image, **options):
    return kit.saved(image, "PNG", **options)


@pytest.fixture
def photos(tmp_path):
    return kit.write_files(tmp_path / "photos", {f"{n}.jpg": kit.jpeg(n, size) for n, size in enumerate(SIZES)})


def by_key(out):
    return {sample["json"]["source_key"]: sample for sample in kit.samples(out)}


@pytest.mark.parametrize("fields", [{}, {"image.crop": "random", "image.buckets.step": 8, "image.flip": True}])
def test_each_size_is_that_of_a_job_of_its_own(tmp_path, photos, encode, on_decoding, fields):
    together = by_key(encode(photos, MEAN | fields | {"views.mid.size": 48, "views.hi.size": 64}))
    for name, size in (("latent", 32), ("mid_latent", 48), ("hi_latent", 64)):
        for key, alone in by_key(encode(photos, MEAN | fields | {"image.size": size})).items():
            for suffix in ("", "_flip")[: 1 + bool(fields)]:
                assert kit.distance(together[key][name + suffix], alone["latent" + suffix]) < 1e-5


def test_all_sizes_come_from_one_decode(tmp_path, encode, on_decoding):
    source, log = kit.write_tars(tmp_path / "in", 1, 5), tmp_path / "log"
    on_decoding([4], lambda seed: log.open("a", buffering=1).write("decoded\n"))
    encode(source, {"views.mid.size": 48, "views.hi.size": 64})
    assert log.read_text() == "decoded\n"


LAYOUTS = {  # the view's `file`, other fields, and the names of the two pictures
    "a suffix": ("source.png", {}, "{}.target.png", "{}.source.png"),
    "an ending": ("-before", {}, "{}.png", "{}-before.png"),
    "two endings": ("_in.png", {"source.image": "_out.png"}, "{}_out.png", "{}_in.png"),
    "a sibling folder": ("refs/", {}, "images/x/{}.png", "refs/x/{}.png"),
    "an inner folder": ("refs/", {}, "{}.png", "refs/{}.png"),
    "a column": ("before", {}, "{}.png", "other/{}0.png"),
}


@pytest.mark.parametrize("packing", ["folder", "zip", "tar", "tar.gz"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_views_file_is_found_and_cut_as_the_image_is(tmp_path, encode, layout, packing):
    (file, fields, main, other), files = LAYOUTS[layout], {}
    for n, size in enumerate(SIZES):
        files |= dict.fromkeys([other.format(n), main.format(n)], png(kit.picture(n, size)))
    del files[other.format(3)]
    if layout == "a column":
        files["metadata.csv"] = "file_name,before\n" + "".join(f"{n}.png,other/{n}0.png\n" for n in range(4))
    fields |= {"vae": "none", "image.crop": "random", "image.keep": True, "views.c": {"file": file, "store": "pixels"}}
    out = encode(kit.packed(tmp_path, packing, files), fields)
    samples = kit.samples(out)
    assert [np.array_equal(sample["c.png"], sample["png"]) for sample in samples] == [True] * 3
    assert [skip["reason"] for skip in kit.skips(out)] == ["no_view"]
    assert "cls" not in samples[0]


def test_a_folder_beside_the_source(tmp_path, photos, encode):
    kit.write_files(tmp_path / "refs", {path.name: path.read_bytes() for path in photos.iterdir()})
    for file in ("refs/", "../refs/", f"{tmp_path}/refs/"):
        samples = kit.samples(encode(photos, MEAN | {"views.c.file": file}))
        assert [kit.distance(x["c_latent"], x["latent"]) < 1e-6 for x in samples] == [True] * 4


def test_columns_of_parquet(tmp_path, encode):
    images = [kit.jpeg(n, size) for n, size in enumerate(SIZES)]
    expected = kit.stack(encode(kit.write(tmp_path / "0.parquet", kit.parquet_bytes({"image": images})), MEAN))
    pairs = kit.parquet_bytes({"images": [[kit.jpeg(9, size), x] for x, size in zip(images, SIZES, strict=True)]})
    out = encode(kit.write(tmp_path / "1.parquet", pairs), MEAN | {"views.c.file": "images.1"})
    assert kit.distance(kit.stack(out, "c_latent"), expected) < 1e-6
    columns = kit.parquet_bytes({"after": images, "Before": [{"bytes": x, "path": "x"} for x in images]})
    fields = MEAN | {"image.crop": "random", "image.flip": True, "views.c.file": "before"}
    out = encode(kit.write(tmp_path / "2.parquet", columns), fields)
    assert kit.distance(kit.stack(out, "c_latent"), kit.stack(out)) < 1e-6
    assert kit.distance(kit.stack(out, "c_latent_flip"), kit.stack(out, "latent_flip")) < 1e-6


def test_each_view_has_its_own_noise_and_the_main_one_keeps_its_own(photos, encode):
    out = encode(photos, {"views.same": {}, "views.again": {}})
    assert np.array_equal(kit.stack(out), kit.stack(encode(photos)))
    assert len({kit.stack(out, name).tobytes() for name in ("latent", "same_latent", "again_latent")}) == 3


@given(st.integers(40, 300), st.integers(40, 300), st.floats(0.3, 3), st.floats(0, 0.999), st.data())
def test_a_file_of_another_resolution_shows_the_same_part(width, height, scale, chance, data):
    spec = ImageSpec(size=(32, 24), crop=data.draw(st.sampled_from(["center", "random", "adm", "stretch"])))
    other = round(width * scale), round(height * scale)
    crop = choose_crop(spec, (width, height), chance)

    def ramps(size, crop):
        x, y = np.meshgrid(*((np.arange(side) + 0.5) / side * 255 for side in size))
        left, top, right, bottom = crop.region
        return apply_crop(np.dstack([x, y, x]).round().astype(np.uint8)[top:bottom, left:right], crop, "bilinear", True)

    difference = ramps(other, aligned(crop, (width, height), other)).astype(int) - ramps((width, height), crop)
    assert np.abs(difference[2:-2, 2:-2]).max() <= 3 + 3 * (spec.crop == "adm")  # its halving drops an odd row
    assert (
        spec.crop != "random"
        or choose_crop(spec, (width, height), chance_of(spec, (width, height), crop.top_left)) == crop
    )


@pytest.mark.parametrize(
    ("main", "other", "stretch", "expected"),
    [
        ((1000, 1000), (950, 1000), 0.05, True),
        ((1000, 1000), (2000, 1900), 0.05, True),
        ((1000, 1000), (940, 1000), 0.05, False),
        ((348, 188), (480, 270), 0.05, True),
        ((348, 188), (480, 270), 0, False),
        ((375, 250), (374, 250), 0, True),
        ((96, 64), (64, 96), 0.05, False),
    ],
)
def test_which_shapes_are_the_same(main, other, stretch, expected):
    assert has_same_shape(main, other, stretch) == has_same_shape(other, main, stretch) == expected


PAIRS = {"same": (60, 40), "nearly": (100, 64), "other": (64, 128)}  # the control's size; the target is 96x64


@pytest.fixture
def pairs(tmp_path):
    files = {f"{name}.png": png(kit.picture(0, (96, 64))) for name in PAIRS}
    files |= {f"{name}.ref.png": png(kit.picture(1, size)) for name, size in PAIRS.items()}
    return kit.write_files(tmp_path / "in", files)


@pytest.mark.parametrize(
    ("view", "sizes"),
    [
        ({}, {"same": (32, 32), "nearly": (32, 32), "other": (24, 40)}),
        ({"buckets": False, "crop": "none"}, {"same": (32, 32), "nearly": (32, 32), "other": (64, 128)}),
        ({"aligned": True}, {"same": (32, 32), "nearly": (32, 32)}),
        ({"aligned": True, "max_stretch": 0}, {"same": (32, 32)}),
        ({"aligned": False}, {"same": (40, 24), "nearly": (40, 24), "other": (24, 40)}),
        ({"aligned": False, "buckets": False, "size": 16}, dict.fromkeys(PAIRS, (16, 16))),
    ],
)
def test_a_files_shape_decides_how_it_is_cut(pairs, encode, view, sizes):
    out = encode(pairs, {"vae": "none", "views.ref": {"file": "ref.png", "store": "pixels"} | view})
    samples, manifest = by_key(out), kit.manifest(out)
    assert {name: sample["ref.png"].shape[1::-1] for name, sample in samples.items()} == sizes
    assert manifest["skipped"].get("other_aspect", 0) == 3 - len(sizes)
    assert manifest["notes"].get("ref_unaligned", 0) == ("aligned" not in view)
    for name, sample in samples.items():
        control = Image.open(pairs / f"{name}.ref.png")
        if view.get("aligned") is not False and name != "other":
            control = control.resize((96, 64), Image.BICUBIC)
        assert kit.psnr(sample["ref.png"], ImageOps.fit(control, sizes[name], Image.BICUBIC)) > 37, name


def test_the_latent_of_a_control_with_another_shape_is_that_of_a_job_of_its_own(tmp_path, pairs, encode):
    fields = MEAN | {"image.buckets.step": 8}
    alone = kit.write_files(tmp_path / "alone", {"a.png": (pairs / "other.ref.png").read_bytes()})
    (expected,) = kit.stack(encode(alone, fields))
    for own in (fields, MEAN):
        sample = by_key(encode(pairs, own | {"views.ref.file": "ref.png"}))["other"]
        assert kit.distance(sample["ref_latent"], expected) < 1e-5


def test_datasets_merge_only_if_they_cut_a_pair_alike(pairs, encode, cli, tmp_path):
    def encoded(**view):
        return encode(pairs, {"vae": "none", "views.ref": {"file": "ref.png", "store": "pixels"} | view})

    usual = encoded()
    cli("remix", usual, encoded(aligned=True, max_stretch=0), "--out", tmp_path / "merged")
    said = cli("remix", usual, encoded(max_stretch=0), "--out", tmp_path / "refused", status=2)
    assert "differs in its views.ref.max_stretch" in said.err


def masks():
    grey = kit.picture(5, (64, 32)).convert("L")
    with_alpha = Image.merge("RGBA", [*kit.picture(6, (64, 32)).split(), grey])
    rotated = Image.Exif()
    rotated[0x112] = 6
    binary = grey.point(lambda value: value > 127)
    return {
        "grey": (png(grey), grey),
        "grey as RGBA": (png(grey.convert("RGBA")), grey),
        "alpha": (png(with_alpha), grey),
        "16 bits": (png(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
        "rotated": (png(grey.transpose(Image.ROTATE_90), exif=rotated), grey),
        "zeros and ones": (png(binary), binary.point(lambda value: value * 255)),
    }


def test_weights_are_the_mean_of_the_cropped_mask(tmp_path, encode):
    files = {f"{name}.jpg": kit.jpeg(0, (64, 32)) for name in [*masks(), "coloured"]}
    files |= {f"{name}-masklabel.png": data for name, (data, _) in masks().items()}
    source = kit.write_files(tmp_path / "in", files | {"coloured-masklabel.png": png(kit.picture(1, (64, 32)))})
    out = encode(source, {"image.crop": "random", "views.mask": {"file": "-masklabel.png", "store": "weights"}})
    assert kit.manifest(out)["skipped"] == {"bad_mask": 1}
    for name, (_, mask) in masks().items():
        sample = by_key(out)[name]
        cropped = np.asarray(mask.crop(sample["json"]["crop"])) / 255
        assert (sample["mask_weights"].dtype, sample["mask_weights"].shape) == (np.float16, (1, 4, 4))
        assert np.abs(sample["mask_weights"][0] - cropped.reshape(4, 8, 4, 8).mean((1, 3))).max() < 5e-4, name


def test_weights_from_the_images_own_alpha(tmp_path, encode):
    data, alpha = masks()["alpha"]
    source = kit.write_files(tmp_path / "in", {"a.png": data, "grey photo.png": png(alpha)})
    a, grey = kit.samples(encode(source, {"image.size": "64x32", "views.mask.store": "weights"}))
    assert np.abs(a["mask_weights"][0] - np.asarray(alpha).reshape(4, 8, 8, 8).mean((1, 3)) / 255).max() < 5e-4
    assert (grey["mask_weights"] == 1).all()


def drawn(left, right, mode="RGB", changed=None):
    """An image of two halves, with some pixels changed."""
    image = Image.new(mode, (64, 32), right)
    image.paste(left, (0, 0, 32, 32))
    for place, value in (changed or {}).items():
        image.putpixel(place, value)
    return image


def label_map():
    image = drawn(1, 0, "P")
    image.putpalette([0, 0, 0, 128, 0, 0])
    return image


WHITE, BLACK = (255, 255, 255, 255), (0, 0, 0, 255)
MASK_FORMS = {
    "one bit": png(drawn(1, 0, "1")),
    "red": png(drawn("red", "black")),
    "green, with an opaque alpha": png(drawn("lime", "black", "RGBA")),
    "dark green": png(drawn((0, 128, 0), "black")),
    "a paint program's red": png(drawn((237, 28, 36), "black")),
    "yellow": png(drawn("yellow", "black")),
    "red as a JPEG": kit.saved(drawn("red", "black"), quality=75),
    "a label map": png(label_map()),
    "a nearly opaque pixel": png(drawn(WHITE, BLACK, "RGBA", {(40, 3): (0, 0, 0, 254)})),
    "a transparent pixel": png(drawn(WHITE, BLACK, "RGBA", {(40, 3): (0, 0, 0, 0)})),
    "nearly opaque throughout": png(drawn((255, 255, 255, 254), (0, 0, 0, 254), "RGBA")),
    "white on nothing": png(drawn(WHITE, (0, 0, 0, 0), "RGBA")),
    "black on nothing": png(drawn(BLACK, (255, 255, 255, 0), "RGBA")),
    "grey with alpha": png(drawn((90, 255), (200, 0), "LA")),
}


@pytest.mark.parametrize("form", MASK_FORMS)
def test_each_form_of_a_mask(form):
    mask = mask_of_file(MASK_FORMS[form], read_header(MASK_FORMS[form], Limits()))
    assert (mask.shape, mask[:, :30].min() >= 250, mask[:, 34:].max() <= 5) == ((32, 64), True, True)


@pytest.mark.parametrize("image", [kit.picture(3), kit.picture(3).convert("L"), Image.new("L", (48, 40), 255)])
def test_a_small_hole_in_a_picture_is_its_mask(image):
    image = image.convert("RGBA")
    image.putpixel((5, 7), (0, 0, 0, 0))
    assert np.array_equal(mask_of_file(png(image), read_header(png(image), Limits())), image.getchannel("A"))


@pytest.mark.parametrize("image", [drawn("red", "white"), drawn("red", "blue", "RGBA"), kit.picture(3)])
def test_a_picture_of_several_colours_is_no_mask(image):
    with pytest.raises(Rejected, match="several colours"):
        mask_of_file(png(image), read_header(png(image), Limits()))


def test_a_photo_with_no_mask_gets_weights_of_one(tmp_path, encode):
    """The first photos have none, and transparency is no mask where the view has a file."""
    files = {f"{n}.png": png(drawn(WHITE, (9, 9, 9, 0), "RGBA")) for n in range(6)}
    source = kit.write_files(tmp_path / "in", files | {"4-masklabel.png": MASK_FORMS["red"]})
    fields = {"image.size": "64x32", "views.mask": {"file": "-masklabel.png", "store": "weights"}}
    out = encode(source, fields)
    expected = np.ones((6, 1, 4, 8))
    expected[4, ..., 4:] = 0
    assert np.array_equal(kit.stack(out, "mask_weights"), expected)
    assert kit.manifest(out)["notes"] == {"mask_unmasked": 5}
    assert kit.manifest(encode(source, fields | {"views.mask.optional": False}))["skipped"] == {"no_view": 5}


def test_a_mask_that_no_sample_has_stops_the_job_unless_it_is_called_optional(tmp_path, photos, encode):
    fields = {"views.mask": {"file": "-msak.png", "store": "weights"}}
    with pytest.raises(UsageError, match=r"none of the first 4 samples has a mask.*views\.mask\.optional=true"):
        encode(photos, fields)
    assert (kit.stack(encode(photos, fields | {"views.mask.optional": True}), "mask_weights") == 1).all()


def test_where_alpha_is_the_mask_the_picture_keeps_its_colours(tmp_path, encode):
    data, _ = masks()["alpha"]
    source, image = kit.write_files(tmp_path / "in", {"a.png": data, "a.ref.png": data}), Image.open(io.BytesIO(data))
    views = {"mask": {"store": "weights"}, "again": {"store": "pixels"}, "ref": {"file": "ref.png", "store": "pixels"}}
    fields = {"image.size": "64x32", "image.keep": "png", "views": views}
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    (sample,) = kit.samples(encode(source, fields))
    assert np.array_equal(sample["png"], image.convert("RGB"))
    assert np.array_equal(sample["again.png"], sample["png"])
    assert kit.psnr(sample["ref.png"], on_white) > 50
    (sample,) = kit.samples(encode(source, fields | {"image.background": [255, 255, 255]}))
    assert kit.psnr(sample["png"], on_white) > 50


def test_a_photo_that_was_only_measured_keeps_its_colours_when_its_alpha_becomes_a_mask(tmp_path, encode, vae_path):
    data, _ = masks()["alpha"]
    measured = encode(kit.write_files(tmp_path / "in", {"a.png": data}), {"vae": "none", "measure": True})
    fields = {"vae.model": vae_path, "image.size": "64x32", "image.keep": "png", "views.mask.store": "weights"}
    (sample,) = kit.samples(encode(measured, fields, recipe=None))
    assert np.array_equal(sample["png"], Image.open(io.BytesIO(data)).convert("RGB"))


def test_a_file_that_no_sample_has_stops_the_job_and_shows_the_names(tmp_path, encode):
    source = kit.write_files(tmp_path / "in", {"a.jpg": kit.jpeg(0), "a.txt": "x"})
    with pytest.raises(UsageError, match=r"no_view.*it has no source\.png, only its image, \.txt"):
        encode(source, {"views.c.file": "source.png"})
    assert not (tmp_path / "out0").exists()


@pytest.mark.parametrize(
    ("view", "fields", "message"),
    [
        ({"file": "x.png", "crop": "random", "aligned": True}, {}, "set its `aligned` to false"),
        ({"size": 64, "optional": True}, {}, "only a view with a `file`"),
        ({"size": 64}, {"vae": "none"}, "needs a VAE"),
        ({"size": 36}, {}, r"change views\.v\.size"),
        ({"size": 36, "store": "weights"}, {}, "must divide by 8"),
        ({"size": 64}, {"image.buckets": ["32x32"]}, "`buckets` of its own"),
        ({"sise": 64}, {}, "did you mean size"),
    ],
)
def test_a_wrong_view_is_named(photos, encode, view, fields, message):
    with pytest.raises(UsageError, match=message):
        encode(photos, fields | {"views.v": view})


def test_a_view_takes_every_field_of_the_image():
    from wdsprep.media.images.views import ViewSpec

    assert ViewSpec.model_fields.keys() - ImageSpec.model_fields.keys() == {
        *("file", "aligned", "max_stretch", "optional", "store")
    }
    assert ImageSpec.model_fields.keys() <= ViewSpec.model_fields.keys()
