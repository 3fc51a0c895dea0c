"""Each script's recipe, from source to export, against a straight-line version of what the script does.

Noise is the one thing that cannot be compared with a script, so these take it from the documented seed.
"""

import io
import json
import random
import zipfile

import diffusers
import h5py
import kit
import models
import numpy as np
import pandas
import pytest
import torch
import transformers as tf
from PIL import Image
from torch.nn.functional import interpolate

pytestmark = pytest.mark.usefixtures("no_gradients")
RUN = ["--device", "cpu", "--precision", "fp32", "--threads", 1]
MSE = "stabilityai/sd-vae-ft-mse"
FROM_LOOPBACK = ["--set", "source.download.private_hosts=true"]
SIDE = 64  # in place of 256 wherever the real VAE runs, to keep the tests quick


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def mse(real):
    return diffusers.AutoencoderKL.from_pretrained(real(MSE))


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def keys_of(dataset):
    return [sample["key"] for sample in kit.samples(dataset)]


def sampled(vae, image, key):
    posterior, seed = vae.encode(kit.signed(image)).latent_dist, [0, int(key[:12], 16), int(key[12:], 16), 0]
    noise = np.random.default_rng(seed).standard_normal(posterior.mean.shape[1:], np.float32)
    return (posterior.mean[0] + posterior.std[0] * torch.from_numpy(noise)).numpy()


def assert_close(ours, expected, dtype=np.float16):
    assert ours.dtype == dtype
    assert max(kit.distance(*pair) for pair in zip(ours, expected, strict=True)) < 1e-3


def visible(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file())


@pytest.mark.slow
def test_cc12m_tokens(tmp_path, cli, hub, mse):
    tars = {
        7: [(kit.jpeg(0, (97, 64)), "  a cat \n"), (kit.jpeg(1), " "), (kit.jpeg(2, (128, 193)), "long " * 50)],
        8: [(kit.jpeg(3), "")],
        9: [(kit.jpeg(4, (50, 70)), "wow!!")],
    }
    members = {
        n: {f"{i}.{s}": x for i, pair in enumerate(rows) for s, x in zip(("jpg", "txt"), pair, strict=True)}
        for n, rows in tars.items()
    }
    hub.commit({f"cc12m-coco-{n:04d}.tar": kit.tar_bytes(files) for n, files in members.items()})
    mse.save_pretrained(tmp_path / "vae")  # the loopback Hub has taken the real one's place
    flags = [
        "--text",
        f"clip={models.save(tmp_path / 'clip', models.clip_tokenizer())}",
        "--vae",
        tmp_path / "vae",
        "--size",
        SIDE,
    ]
    cli(
        "encode",
        "hf://datasets/own/name/cc12m-coco-{0007..0009}.tar",
        "--recipe",
        "cc12m-tokens",
        "--out",
        tmp_path / "d",
        *flags,
        *RUN,
    )
    cli("export", tmp_path / "d", "--format", "npz", "--out", tmp_path / "x")

    assert visible(tmp_path / "x") == ["shard_0007.npz", "shard_0009.npz"]
    keys = iter(keys_of(tmp_path / "d"))
    for number in (7, 9):
        latents, captions = [], []
        for data, caption in tars[number]:
            if caption.strip():
                image = opened(data)
                width, height = (int(side * SIDE / min(image.size) + 0.5) for side in image.size)
                left, top = (width - SIDE) // 2, (height - SIDE) // 2
                image = image.resize((width, height), Image.BICUBIC).crop((left, top, left + SIDE, top + SIDE))
                latents.append(sampled(mse, image, next(keys)) * 0.18215)
                captions.append(caption.strip())
        tokens = models.clip_tokenizer()(captions, padding="max_length", max_length=40, truncation=True).input_ids
        with np.load(tmp_path / f"x/shard_{number:04d}.npz") as file:
            assert list(file) == ["latents", "tokens"]
            np.testing.assert_array_equal(file["tokens"], np.array(tokens, np.int32), strict=True)
            assert_close(file["latents"], latents)


@pytest.mark.slow
def test_cc12m_cleaned(tmp_path, cli, site, mse, monkeypatch):
    monkeypatch.setattr("wdsprep.export.arrays._PT_SAMPLES", 2)
    sizes = [(300, 256), (255, 300), (411, 256), (300, 300), (256, 409), (280, 290), (260, 260), (270, 270)]
    images = [kit.jpeg(n, size) for n, size in enumerate(sizes)]
    for tar in range(2):
        files = {
            f"{n}.{s}": x
            for n in range(4 * tar, 4 * tar + 4)
            for s, x in (("jpg", images[n]), ("txt", "alt"), ("json", f'{{"url": "u{n}"}}'))
        }
        site.add(f"{tar}.tar", kit.tar_bytes(files))
    rows = [
        (7, "h", ""),
        (6, " g ", "G"),
        (4, "", "E"),
        (0, "a", "A"),
        (0, "again", ""),
        (1, "b", ""),
        (2, "c", ""),
        (5, "", None),
    ]
    columns = dict(
        zip(
            ("url", "caption_llava_short", "caption_llava"),
            zip(*((f"u{n}", *x) for n, *x in rows), strict=True),
            strict=True,
        )
    )
    flags = ["--join", site.add("t.parquet", kit.parquet_bytes(columns)), "--limit", 3, "--size", SIDE]
    cli("encode", f"{site.url}/{{0..1}}.tar", "--recipe", "cc12m-cleaned", "--out", tmp_path / "d", *flags, *RUN)
    cli("export", tmp_path / "d", "--format", "pt", "--out", tmp_path / "x")

    table, latents, captions = {n: (short or long or "").strip() for n, short, long in reversed(rows)}, [], []
    keys = iter(keys_of(tmp_path / "d"))
    for n, size in enumerate(sizes):
        if table.get(n) and min(size) >= 256 and max(size) / min(size) <= 1.6 and len(captions) < 3:
            latents.append(
                sampled(mse, kit.center_crop(opened(images[n]), SIDE), next(keys)) * mse.config.scaling_factor
            )
            captions.append(table[n])
    assert visible(tmp_path / "x") == ["shard_00000.pt", "shard_00001.pt"]
    files = [torch.load(tmp_path / "x" / name) for name in visible(tmp_path / "x")]
    assert [list(file) for file in files] == [["latents", "captions"]] * 2
    assert [file["captions"] for file in files] == [captions[:2], captions[2:]] == [["a", "E"], ["g"]]
    assert_close(torch.cat([file["latents"] for file in files]).numpy(), latents)


@pytest.mark.slow
def test_coco_clip(tmp_path, cli, site, mse):
    images = [
        {"id": n, "file_name": f"{n}.jpg", "coco_url": site.add(f"{n}.jpg", kit.jpeg(n, (90, 70)))} for n in range(6)
    ]
    notes = [{"image_id": n, "caption": f"{word} of {n} "} for word in ("photo", "other") for n in (3, 1, 5, 0, 4, 2)]
    files = {"annotations/captions_train2014.json": json.dumps({"images": images, "annotations": notes})}
    source = site.add("annotations.zip", kit.zip_bytes(files | {"annotations/captions_val2014.json": "{}"}))
    del site.files["4.jpg"]
    clip = models.save(tmp_path / "clip", models.whole_clip(), models.clip_tokenizer())
    cli(
        "encode",
        source,
        "--recipe",
        "coco-clip",
        "--out",
        tmp_path / "d",
        "--text",
        f"clip={clip}",
        "--limit",
        4,
        "--size",
        SIDE,
        *FROM_LOOPBACK,
        *RUN,
    )
    cli("export", tmp_path / "d", "--format", "npy", "--out", tmp_path / "x")

    first = {}
    for note in notes:
        first.setdefault(note["image_id"], note["caption"])
    order = list(first)
    random.Random(0).shuffle(order)
    order = [n for n in order if f"{n}.jpg" in site.files][:4]
    pixels = torch.cat([kit.signed(kit.center_crop(opened(site.files[f"{n}.jpg"]), SIDE)) for n in order])
    inputs = models.clip_tokenizer()(
        [*map(first.get, order), ""], padding="max_length", max_length=40, return_tensors="pt"
    )
    text = tf.CLIPTextModel.from_pretrained(clip)(**inputs)
    expected = {
        "latents.npy": mse.encode(pixels).latent_dist.mean * 0.18215,
        "null_pool.npy": text.pooler_output[4:],
        "null_seq.npy": text.last_hidden_state[4:],
        "text_pool.npy": text.pooler_output[:4],
        "text_seq.npy": text.last_hidden_state[:4],
    }
    assert visible(tmp_path / "x") == list(expected)
    assert kit.captions(tmp_path / "d") == [first[n] for n in order]
    for name, values in expected.items():
        assert_close(np.load(tmp_path / "x" / name), values)


@pytest.mark.slow
def test_urls_sdxl(tmp_path, cli, site, vae_path):
    import cv2
    import open_clip

    captions = [' "a", b\r\nc ', "=1+1", "dead", "<script> é " + "long " * 90, "past the rows"]
    sizes = [(512, 384), (128, 160), (9, 9), (256, 256), (300, 300)]
    urls = [site.add(f"{n}.png", kit.saved(kit.picture(n, size), "PNG")) for n, size in enumerate(sizes)]
    del site.files["2.png"]
    source = site.add("grit.parquet", kit.parquet_bytes({"link": urls, "alt": captions})) + "?download=true"
    clip = models.open_clip_folder(tmp_path / "clip", quick_gelu=True)
    flags = [
        "--url-col",
        "link",
        "--caption-col",
        "alt",
        "--rows",
        4,
        "--set",
        "source.unit_size=10",
        "--batch-size",
        2,
    ]
    flags += ["--vae", vae_path, "--text", f"clip=open_clip:{tmp_path}/clip", *FROM_LOOPBACK]
    cli("encode", source, "--recipe", "urls-sdxl", "--out", tmp_path / "d", *flags, *RUN)
    cli("export", tmp_path / "d", "--format", "hdf5", "--out", tmp_path / "x")

    kept, latents = [0, 1, 3], []
    for n, key in zip(kept, keys_of(tmp_path / "d"), strict=True):
        pixels, scale = cv2.imdecode(np.frombuffer(site.files[f"{n}.png"], np.uint8), 1), 256 / min(sizes[n])
        pixels = cv2.resize(
            pixels,
            [round(x * scale) for x in sizes[n]],
            interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LANCZOS4,
        )
        top, left = ((side - 256) // 2 for side in pixels.shape[:2])
        data = cv2.imencode(".jpg", pixels[top : top + 256, left : left + 256], [cv2.IMWRITE_JPEG_QUALITY, 95])[1]
        latents.append(sampled(kit.small_vae(), opened(data.tobytes()), key))
    expected = {
        "image_latents": latents,
        "text_encodings": clip.encode_text(open_clip.tokenize([captions[n] for n in kept])),
    }
    assert visible(tmp_path / "x") == [
        "config.json",
        "image_latents.hdf5",
        "metadata.csv",
        "metadata.jsonl",
        "text_encodings.hdf5",
    ]
    for name, values in expected.items():
        with h5py.File(tmp_path / f"x/{name}.hdf5") as file:
            assert (list(file), file[name].maxshape[0], bool(file[name].chunks)) == ([name], None, True)
            assert_close(file[name][:], values)
    rows = pandas.read_json(tmp_path / "x/metadata.jsonl", lines=True).to_dict("list")
    assert rows == {"text": [captions[n] for n in kept], "url": [urls[n] for n in kept]}
    settings = {"data_link": f"{site.url}/grit.parquet", "caption_col": "alt", "url_col": "link", "image_size": 256}
    settings |= {"batch_size": 2, "number_sample_per_shard": 10}
    assert settings.items() <= json.loads((tmp_path / "x/config.json").read_text()).items()


def test_repa_dinov2(tmp_path, cli, real):
    from timm.layers import resample_abs_pos_embed

    name, sizes = (
        real("facebook/dinov2-small"),
        {"b/x/1.png": (256, 256), "a/2.png": (700, 530), "c/3.png": (256, 256), "0.png": (256, 256)},
    )
    images = {path: kit.picture(n, size) for n, (path, size) in enumerate(sizes.items())}
    kit.write_files(tmp_path / "in", {path: kit.saved(image, "PNG") for path, image in images.items()})
    cli(
        "encode",
        tmp_path / "in",
        "--recipe",
        "repa-dinov2",
        "--out",
        tmp_path / "d",
        "--vision",
        f"dino={name}",
        "--limit",
        3,
        *RUN,
    )
    for out in ("x", "x.zip"):
        cli("export", tmp_path / "d", "--format", "features", "--out", tmp_path / out)

    model = tf.Dinov2Model.from_pretrained(name)
    model.embeddings.position_embeddings.data = resample_abs_pos_embed(model.embeddings.position_embeddings, [16, 16])
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    names = [f"00000/img-feature-{n:08d}.npy" for n in range(3)]
    for file, path in zip(names, sorted(images), strict=False):
        x = ((kit.signed(kit.adm_crop(images[path], 256)) + 1) / 2 - mean) / std
        assert_close(
            np.load(tmp_path / "x" / file),
            model(interpolate(x, 224, mode="bicubic")).last_hidden_state[:, 1:],
            np.float32,
        )
    assert visible(tmp_path / "x") == [*names, "dataset.json"]
    assert json.loads((tmp_path / "x/dataset.json").read_text()) == {"labels": [[x, n] for n, x in enumerate(names)]}
    with zipfile.ZipFile(tmp_path / "x.zip") as archive:
        assert {x.filename: (x.compress_type, archive.read(x)) for x in archive.infolist()} == {
            file: (zipfile.ZIP_STORED, (tmp_path / "x" / file).read_bytes()) for file in visible(tmp_path / "x")
        }


@pytest.mark.parametrize(("format", "input_range"), [("edm2", "unit"), ("repa", "signed")])
def test_edm2_and_repa(tmp_path, cli, encode, format, input_range):
    images = [kit.picture(n, (32, 32)) for n in range(2)]
    files = {f"{n}.png": kit.saved(image, "PNG") for n, image in enumerate(images)}
    source = kit.write_files(tmp_path / "in", files | {"dataset.json": '{"labels": [["0.png", 5]]}'})
    out = encode(
        source, {"vae.latent": "moments", "vae.store": "float32", "vae.input_range": input_range, "image.keep": True}
    )
    cli("export", out, "--format", format, "--out", tmp_path / "x")
    root = tmp_path / "x" / ("vae-sd" if format == "repa" else "")
    for n, image in enumerate(images):
        posterior = (
            kit.small_vae().encode((kit.signed(image) + 1) / 2 if format == "edm2" else kit.signed(image)).latent_dist
        )
        assert_close(
            np.load(root / f"00000/img-mean-std-{n:08d}.npy")[None],
            torch.cat([posterior.mean, posterior.std], 1),
            np.float32,
        )
        if format == "repa":
            np.testing.assert_array_equal(Image.open(tmp_path / f"x/images/00000/img{n:08d}.png"), image)
    assert json.loads((root / "dataset.json").read_text()) == {"labels": None}
    other = "repa" if format == "edm2" else "edm2"
    assert "vae.input_range" in cli("export", out, "--format", other, "--out", tmp_path / "y", status=2).err
