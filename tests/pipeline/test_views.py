"""More pictures of a sample: other sizes, other files, and masks."""

import kit
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from wdsprep import UsageError
from wdsprep.media.images.geometry import aligned, chance_of, choose_crop
from wdsprep.media.images.resize import apply_crop
from wdsprep.media.images.spec import ImageSpec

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


def test_another_aspect_is_skipped_unless_the_view_is_cut_on_its_own(tmp_path, encode):
    files = {"a.jpg": kit.jpeg(0, (96, 64)), "a.ref.jpg": kit.jpeg(1, (48, 32)), "b.jpg": kit.jpeg(2, (96, 64))}
    source = kit.write_files(tmp_path / "in", files | {"b.ref.jpg": kit.jpeg(3, (64, 96))})
    fields = {"vae": "none", "image.buckets.step": 8, "views.ref": {"file": "ref.jpg", "store": "pixels"}}
    out = encode(source, fields)
    assert (list(by_key(out)), kit.manifest(out)["skipped"]) == (["a"], {"other_aspect": 1})
    assert by_key(out)["a"]["ref.png"].shape == (24, 40, 3)
    sample = by_key(encode(source, fields | {"views.ref.aligned": False, "views.ref.size": 16}))["b"]
    assert kit.psnr(sample["ref.png"], np.asarray(kit.center_crop(Image.open(source / "b.ref.jpg"), 16))) > 45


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


def test_a_file_that_no_sample_has_stops_the_job_and_shows_the_names(tmp_path, encode):
    source = kit.write_files(tmp_path / "in", {"a.jpg": kit.jpeg(0), "a.txt": "x"})
    with pytest.raises(UsageError, match=r"no_view.*it has no source\.png, only its image, \.txt"):
        encode(source, {"views.c.file": "source.png"})
    assert not (tmp_path / "out0").exists()


@pytest.mark.parametrize(
    ("view", "fields", "message"),
    [
        ({"file": "x.png", "crop": "random"}, {}, "set its `aligned` to false"),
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

    assert ViewSpec.model_fields.keys() - ImageSpec.model_fields.keys() == {"file", "aligned", "store"}
    assert ImageSpec.model_fields.keys() <= ViewSpec.model_fields.keys()
