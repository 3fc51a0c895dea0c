"""The trainers' caches, read with no trainer. test_own_code.py holds the same names against the trainers' code."""

import json
import os
import shlex
import shutil
import tomllib
from collections import Counter
from pathlib import Path

import kit
import numpy as np
import pipelines
import pytest
import videos
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import wdsprep
from wdsprep.export.trainers.cache import as_toml

RUN = {"device": "cpu", "precision": "fp32", "threads": 1, "quiet": True}
WIDE, SQUARE = (256, 64), (72, 64)
MEAN = {"vae.latent": "mean"}
CONTROL = {"views.control.file": "source.png"}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return lambda family: root / family if (root / family).exists() else pipelines.saved(root / family, family)


@pytest.fixture
def make(tmp_path, model):
    def run(family, fields=None, files=None, out="data"):
        source = kit.write_files(tmp_path / "in", files or {"a.jpg": kit.jpeg(0, SQUARE), "a.txt": "a cat"})
        own = {"model": model(family), "image.size": 64, "image.buckets.step": 32}
        assert wdsprep.prepare(source, tmp_path / out, set=own | (fields or {}), form="library", **RUN).complete
        return tmp_path / out

    return run


@pytest.fixture
def export(tmp_path, cli):
    def run(dataset, format, status=0, out="cache"):
        return cli("export", dataset, "--format", format, "--out", tmp_path / out, status=status)

    return run


def read(path):
    if path.suffix == ".npz":
        return dict(np.load(path))
    with safe_open(path, "np") as file:
        return {name: file.get_tensor(name) for name in file.keys()} | {"metadata": file.metadata()}  # noqa: SIM118


def items(out):
    """Each with its line of the listing, its part of the dataset file, and all that its files hold."""
    found = []
    for table in tomllib.loads((out / "dataset.toml").read_text("utf-8"))["datasets"]:
        table |= table.pop("subsets", [{}])[0]
        folder = Path(table.get("cache_directory") or table["image_dir"])
        (listing,) = (path for name, path in table.items() if name.endswith("_file"))
        for line in map(json.loads, Path(listing).open()):
            stem = Path(line.get("video_path") or line["image_path"]).stem
            paths = sorted(folder.glob(f"{stem}_*"), key=lambda path: "_te" in path.name)
            held = {name: value for path in paths for name, value in read(path).items()}
            found.append(table | line | held | {"stem": stem, "paths": paths})
    return found


def tensors(item):
    return {name: value.shape for name, value in item.items() if isinstance(value, np.ndarray)}


def printed_command(result):
    (line,) = [line for line in result.out.splitlines() if line.startswith("accelerate launch ")]
    return shlex.split(line)[2:]


def run_its_command(cli, refusal):
    """Gives the dataset that it makes."""
    program, *arguments = shlex.split(refusal.partition("Export what this makes: ")[2])
    assert program == "wdsprep"
    cli(*arguments, "--device", "cpu", "--threads", 1, "--form", "library")
    return arguments[-1]


def edit(number, *controls, caption="make it red"):
    files = {f"{number}.target.png": kit.saved(kit.picture(number, SQUARE), "PNG"), f"{number}.txt": caption}
    return files | {f"{number}.{name}.png": kit.saved(kit.picture(number + 9, size), "PNG") for name, size in controls}


@given(st.text().filter(str.isprintable))
def test_a_path_stays_text_in_the_dataset_file(text):
    assert tomllib.loads(as_toml([("[[a]]", {"b": text, "c": (1, 2)})])) == {"a": [{"b": text, "c": [1, 2]}]}


def test_musubi_with_captions_flips_and_repeats(tmp_path, make, export):
    files = {"3_a/0.jpg": kit.jpeg(0, SQUARE), "3_a/0.txt": "a cat\na cat on a mat"}
    files |= {"1_b/1.jpg": kit.jpeg(1, WIDE), "1_b/1.txt": "a dog"}
    data = make("Z-Image", MEAN | {"source.captions": 2, "image.flip": True}, files)
    out = tmp_path / """it's a "cache" \\ $(x) é"""
    result = export(data, "musubi", out=out)
    script = "src/musubi_tuner/zimage_train_network.py"
    arguments = ["--dataset_config", str(out / "dataset.toml"), "--network_module", "networks.lora_zimage"]
    assert printed_command(result) == [script, *arguments]
    assert "each sample 4 times" in result.out
    assert not result.err.count("warning")

    found, samples = items(out), {x["key"]: x for x in kit.samples(data)}
    assert Counter((x["caption"], x["num_repeats"], *x["resolution"]) for x in found) == {
        ("a cat", 3, 64, 64): 2,
        ("a cat on a mat", 3, 64, 64): 2,
        ("a dog", 1, 128, 32): 4,
    }
    for item in found:
        sample, (width, height) = samples[item["stem"].split("-")[0]], item["resolution"]
        size = "0072x0064" if width == 64 else "0256x0064"
        assert [x.name for x in item["paths"]] == [f"{item['stem']}_{x}.safetensors" for x in (f"{size}_zi", "zi_te")]
        stored = sample["latent_flip" if item["stem"].endswith("flip") else "latent"]
        assert kit.distance((item[f"latents_1x{height // 8}x{width // 8}_float32"] - 0.2) * 0.4, stored) < 1e-5
        text = sample["prompt_hidden" if item["caption"] == sample["txt"] else "prompt_hidden_1"]
        assert np.array_equal(item["varlen_llm_embed_float16"], text)
        assert item["metadata"] == {"architecture": "z_image", "caption1": item["caption"], "format_version": "1.0.1"}
    assert len({os.stat(path).st_ino for item in found for path in item["paths"]}) < 2 * len(found)
    export(data, "musubi", out=out)  # it replaces itself


def test_sd_scripts_with_flips_and_a_mask(tmp_path, make, export):
    mask = kit.saved(kit.picture(5, (96, 64)).convert("L"), "PNG")
    files = {"a.jpg": kit.jpeg(0, (96, 64)), "a.txt": "a cat\non a mat", "a-masklabel.png": mask}
    data = make("FLUX.1", {"image.flip": True, "views.mask": {"file": "-masklabel.png", "store": "weights"}}, files)
    command = printed_command(export(data, "sd-scripts"))
    assert command[0] == "flux_train_network.py"
    assert {"--cache_latents_to_disk", "--cache_text_encoder_outputs_to_disk"} < set(command)
    assert command[-1] == "--t5xxl_max_token_length=512"

    (item,), (sample,) = items(tmp_path / "cache"), kit.samples(data)
    assert [x.name for x in item["paths"]] == [f"{sample['key']}_{x}.npz" for x in ("0096x0064_flux", "flux_te")]
    assert (item["caption"], item["flip_aug"], item["alpha_mask"]) == ("a cat on a mat", True, True)
    same = {"latents_8x8": "latent", "latents_flipped_8x8": "latent_flip", "t5_out": "prompt_hidden"}
    assert all(np.array_equal(item[theirs], sample[ours]) for theirs, ours in same.items())
    assert np.array_equal(item["l_pooled"], sample["prompt_pooled"])
    assert np.array_equal(item["alpha_mask_8x8"].reshape(8, 8, 8, 8).mean((1, 3)), sample["mask_weights"][0])
    assert (item["original_size_8x8"].tolist(), item["crop_ltrb_8x8"].astype(int).tolist()) == (
        [96, 64],
        [0, 10, 64, 52],
    )
    assert (item["txt_ids"].shape, item["t5_attn_mask"].shape, item["apply_t5_attn_mask"]) == ((512, 3), (512,), False)


@slow
@pytest.mark.parametrize(
    ("format", "family", "suffixes", "names", "last_argument"),
    [
        ("musubi", "FLUX.2", "f2d f2d_te", "latents_4x4_float32 ctx_vec_float16", "dev"),
        (
            "musubi",
            "Krea 2",
            "kr2 kr2_te",
            "latents_1x8x8_float32 varlen_krea2_vl_embed_float16",
            "networks.lora_krea2",
        ),
        ("musubi", "Wan", "wan wan_te", "latents_1x8x8_float32 varlen_t5_float16", "networks.lora_wan"),
        ("sd-scripts", "SD 1.5", "sd", "latents crop_ltrb", "--cache_latents_to_disk"),
        ("sd-scripts", "SD3", "sd3 sd3_te", "latents_8x8 lg_out lg_pooled t5_out", "--t5xxl_max_token_length=256"),
        ("sd-scripts", "Lumina 2", "lumina lumina_te", "latents_8x8 hidden_state", "--system_prompt=-It's $(a)"),
    ],
)
def test_each_familys_names(tmp_path, make, export, format, family, suffixes, names, last_argument):
    options = {"prompt.options.system_prompt": "-It's $(a)"} if family == "Lumina 2" else {}
    result = export(make(family, {"vae.latent": "moments"} | options), format)
    (item,) = items(tmp_path / "cache")
    assert [
        x.stem.removeprefix(f"{item['stem']}_").removeprefix("0072x0064_") for x in item["paths"]
    ] == suffixes.split()
    assert tensors(item).keys() >= set(names.split())
    assert printed_command(result)[-1] == last_argument
    assert ("--task with t2v-1.3B or" in result.out) == (family == "Wan")


@slow
def test_controls_that_vary_and_text_that_sees_them(tmp_path, make, export):
    files = edit(0, ("source", SQUARE), ("style", (32, 128))) | edit(1, ("source", SQUARE))
    fields = CONTROL | {"views.control2": {"file": "style.png", "optional": True}, "image.flip": True}
    data = make("Qwen-Image-Edit Plus", fields, files)
    assert "--model_version with edit-2509 or edit-2511" in export(data, "musubi").out
    found = {x["stem"]: x for x in items(tmp_path / "cache")}
    assert len(found) == 4
    for sample, flip in ((x, flip) for x in kit.samples(data) for flip in ("", "_flip")):
        names = {"latents_1x8x8_float32": "latent", "latents_control_0_1x8x8_float32": "control_latent"}
        if "control2_latent" in sample:
            names["latents_control_1_1x16x4_float32"] = "control2_latent"
        expected = {theirs: sample[ours + flip][:, None] for theirs, ours in names.items()}
        expected["varlen_vl_embed_float16"] = sample[f"prompt_hidden{flip}"]
        item = found[sample["key"] + flip.replace("_", "-")]
        assert tensors(item).keys() == expected.keys()
        assert all(np.array_equal(item[name], value) for name, value in expected.items())


@slow
def test_sizes_moments_and_codes_give_what_plain_latents_give(tmp_path, make, export):
    """With no encoded text, sd-scripts encodes the captions itself."""
    fields = {"prompt": "none", "image.flip": True, "views.hi": {"size": 128, "buckets": {"step": 32}}}
    kinds = {"plain": {"vae.normalize": False}, "moments": {"vae.latent": "moments"}, "codes": {"vae.store": "uint8"}}
    for name, own in kinds.items():
        result = export(make("SDXL", fields | own, out=name), "sd-scripts", out=f"{name}-cache")
        assert printed_command(result)[-1] == "--cache_latents_to_disk"
    (sample,) = kit.samples(tmp_path / "plain")
    for name, tolerance in (("plain", 1e-9), ("moments", 1e-3), ("codes", 2e-2)):
        large, small = items(tmp_path / f"{name}-cache")
        assert (small["resolution"], large["resolution"], len(small["paths"])) == ([64, 64], [128, 128], 1)
        assert kit.distance(small["latents"], sample["latent"]) < tolerance
        assert kit.distance(large["latents_flipped"], sample["hi_latent_flip"]) < tolerance


@slow
def test_a_split_with_groups_and_a_missing_value(tmp_path, make, export, cli):
    files = {f"{n}.{x}": y for n in range(6) for x, y in (("jpg", kit.jpeg(n, SQUARE)), ("txt", f"cat {n}"))}
    data = make("SDXL", {}, files)
    wdsprep.remix([data], tmp_path / "split", split={"val": 0.5}, quiet=True)
    gone = kit.samples(tmp_path / "split/val")[0]
    (tmp_path / "in" / gone["json"]["source_key"]).with_suffix(".jpg").unlink()
    cli("add", tmp_path / "split", "--set", "views.mask.store=weights", "--device", "cpu")
    result = export(tmp_path / "split", "sd-scripts")
    assert "Exported 5 samples" in result.out
    assert "left out 1 sample " in result.err
    assert printed_command(result)[2] == str(tmp_path / "cache/train/dataset.toml")
    found = {x["stem"]: x for side in ("train", "val") for x in items(tmp_path / "cache" / side)}
    samples = {x["key"]: x for x in kit.samples(data) if x["key"] != gone["key"]}
    assert found.keys() == samples.keys()
    for key, sample in samples.items():
        assert found[key]["alpha_mask"].min() == 1
        assert np.array_equal(found[key]["hidden_state1"], sample["prompt_hidden"][:, :16])
        assert np.array_equal(found[key]["hidden_state2"], sample["prompt_hidden"][:, 16:])


@slow
def test_clips_and_stills_for_image_to_video(tmp_path, make, export):
    files = {"a.mp4": videos.mp4(0, 11, SQUARE), "b.mp4": videos.mp4(1, 6, SQUARE), "c.jpg": kit.jpeg(0, SQUARE)}
    fields = MEAN | {"video.frames": [5, 9], "first_hidden.resize": "original", "image.flip": True}
    data = make("Wan I2V", fields, files | {f"{name}.txt": name for name in "abc"})
    assert printed_command(export(data, "musubi"))[-2:] == ["--task", "i2v-14B"]
    assert "is made for Wan I2V" in export(data, "sd-scripts", status=2, out="other").err
    found, samples = items(tmp_path / "cache"), {x["txt"]: x for x in kit.samples(data)}
    assert Counter(x["caption"] for x in found) == dict.fromkeys("abc", 2)
    for item in found:
        span, frames, cells = {"a": ("_00000-009", [9], 3), "b": ("_00000-005", [5], 2), "c": ("", None, 1)}[
            item["caption"]
        ]
        sample, flip = samples[item["caption"]], "_flip" * item["stem"].endswith("flip")
        assert item["paths"][0].name == f"{item['stem']}{span}_0072x0064_wan.safetensors"
        assert (item.get("target_frames"), "video_jsonl_file" in item) == (frames, bool(frames))
        assert np.array_equal(item[f"latents_{cells}x8x8_float32"], sample[f"latent{flip}"])
        mask, first = np.split(item[f"latents_image_{cells}x8x8_float32"], [4])
        assert mask.mean((0, 2, 3)).tolist() == [1, 0, 0][:cells]
        assert np.array_equal(first, sample[f"first_latent{flip}"])
        assert np.array_equal(item["clip_float16"], sample[f"first_hidden{flip}"])


CLIP, NINE = {"a.mp4": videos.mp4(0, 20, SQUARE, 24), "a.txt": "a cat"}, {"video.frames": [9]}
LONG = {"a.jpg": kit.jpeg(0, SQUARE), "a.txt": "a red fox, " * 200}
MASK = {"views.mask.store": "weights"}


@slow
@pytest.mark.parametrize(
    ("format", "family", "fields", "files", "needs"),
    [
        ("musubi", "Qwen-Image", {}, None, ["the mean"]),
        (
            "musubi",
            "Qwen-Image",
            MEAN | {"vae.normalize": False} | MASK,
            LONG,
            ["normalised", "1024 tokens", "no mask"],
        ),
        ("musubi", "Z-Image", {"prompt": "none", "vae.input_range": "unit"}, None, ["text", "[-1, 1]"]),
        ("musubi", "Z-Image", {"vae": "none"}, None, ["own VAE"]),
        ("musubi", "FLUX.2 Klein", {"prompt.options.max_sequence_length": 64}, None, ["max_sequence_length=512"]),
        ("musubi", "FLUX.1 Kontext", CONTROL, edit(0, ("source", SQUARE)), ["a draw"]),
        ("musubi", "Wan", NINE | {"video.fps": "native"}, CLIP, ["16 frames a second"]),
        ("musubi", "Wan I2V", NINE, CLIP, ["the mean", "Wan's own code"]),
        ("musubi", "Wan I2V", NINE | MEAN | {"first_latent": "none", "first_hidden": "none"}, CLIP, ["latent", "CLIP"]),
        ("sd-scripts", "SDXL", {"prompt.options.clip_skip": 1, "prompt.tokenization": "library"}, None, ["tokens"]),
        ("sd-scripts", "SDXL", {"image.size": 48, "image.buckets.step": 16, "seed": 5} | MEAN, None, ["divide by 32"]),
    ],
)
def test_a_refusals_command_makes_what_is_needed(tmp_path, make, export, cli, format, family, fields, files, needs):
    refusal = export(make(family, fields, files, out="it's $(my) data"), format, status=2).err.strip()
    assert all(need in refusal for need in needs), refusal
    assert not (tmp_path / "cache/dataset.toml").exists()
    export(mended := run_its_command(cli, refusal), format)
    assert len(items(tmp_path / "cache")) == 1
    assert kit.manifest(mended)["recipe"]["seed"] == fields.get("seed", 0)


@slow
def test_a_dataset_with_no_pipeline_gets_the_one_that_its_text_is_from(tmp_path, model, encode, export, cli):
    source = kit.write_files(tmp_path / "in", {"a.jpg": kit.jpeg(0), "a.txt": "a cat"})
    data = encode(source, {"text.clip": {"model": str(model("SDXL")), "subfolder": "text_encoder", "layer": -2}})
    export(mended := run_its_command(cli, export(data, "sd-scripts", status=2).err), "sd-scripts")
    assert kit.manifest(mended)["models"]["latent"]["model"] == str(model("SDXL"))


@slow
def test_a_column_that_was_left_out_is_encoded_again(tmp_path, make, export, cli):
    wdsprep.remix([make("FLUX.1")], tmp_path / "less", columns="latent,txt,prompt_hidden", quiet=True)
    refusal = export(tmp_path / "less", "sd-scripts", status=2).err
    assert "the column prompt_pooled" in refusal
    export(run_its_command(cli, refusal), "sd-scripts")
    assert items(tmp_path / "cache")[0]["l_pooled"].shape == (16,)


@slow
@pytest.mark.parametrize(("store", "tolerance"), [("int8", 2e-2), ("bfloat16", 5e-3)])
def test_packed_text_is_unpacked(tmp_path, make, export, store, tolerance):
    (exact,) = kit.samples(make("Qwen-Image", MEAN, out="plain"))
    export(make("Qwen-Image", MEAN | {"prompt.store": store}), "musubi")
    ((name, text),) = [entry for entry in items(tmp_path / "cache")[0].items() if entry[0].startswith("varlen")]
    assert name == f"varlen_vl_embed_{text.dtype}"
    assert kit.distance(text, exact["prompt_hidden"]) < tolerance


@slow
def test_what_cannot_be_mended_by_encoding(tmp_path, make, export, cli):
    data = make("Z-Image", MEAN | {"views.depth.file": "source.png"}, edit(0, ("source", SQUARE)))
    assert "is for SD 1.5, SDXL, SD3, FLUX.1, Lumina 2, and" in export(data, "sd-scripts", status=2).err
    for out, message in (("a[1]", "for a pattern"), ("a\nb", "no dataset file can hold"), ("a.zip", "cannot be a zip")):
        assert message in export(data, "musubi", status=2, out=out).err
    shutil.rmtree(tmp_path / "in")
    assert "leaves out the view depth" in export(data, "musubi").err
