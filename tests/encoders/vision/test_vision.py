import json

import kit
import models
import numpy as np
import pytest
import timm
import torch
import transformers as tf
from PIL import Image
from torch.nn.functional import interpolate

from wdsprep import UsageError
from wdsprep.run.device import hardware

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OPENAI = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
HALF = (0.5,) * 3, (0.5,) * 3
GRID = {"interpolate_pos_encoding": True}
TIMM = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}


def prepared(pixels, colors, size=None):
    mean, std = (torch.tensor(values)[:, None, None] for values in colors)
    x = (torch.from_numpy(np.array(pixels)).permute(0, 3, 1, 2) / 255 - mean) / std
    return interpolate(x, size, mode="bicubic") if size else x


@pytest.fixture
def run(tmp_path, encode):
    def make(spec, size="64x32", images=None, flip=False, **options):
        images = images or [kit.picture(seed) for seed in range(3)]
        source = kit.write_tar(tmp_path / "a.tar", {f"{i}.png": kit.saved(x, "PNG") for i, x in enumerate(images)})
        spec = {"outputs": "patches,pooled", "store": "float32"} | spec | {"model": str(spec["model"])}
        out = encode(
            source, {"vae": "none", "vision.v": spec, "image": {"size": size, "keep": True, "flip": flip}}, **options
        )
        for name, column in kit.manifest(out)["columns"].items():
            assert not name.startswith("v_") or column["shape"] == list(kit.stack(out, name).shape[1:])
        return out

    return make


def build(kind, patch, **config):
    torch.manual_seed(0)
    kind = getattr(tf, kind)
    return models.shaken(kind(kind.config_class(**models.TINY, image_size=5 * patch, patch_size=patch, **config)))


@pytest.mark.parametrize(
    ("kind", "config", "patch", "size", "prefix", "call"),
    [
        ("Dinov2Model", {}, 7, (28, 56), 1, {}),
        ("Dinov2WithRegistersModel", {"num_register_tokens": 4}, 7, (28, 56), 5, {}),
        ("IJepaModel", {}, 7, (28, 56), 0, GRID),
        ("ViTModel", {}, 8, None, 1, GRID),
    ],
)
@torch.no_grad()
def test_transformers_families(tmp_path, run, kind, config, patch, size, prefix, call):
    model = build(kind, patch, **config)
    out = run({"model": models.save(tmp_path / "m", model)}, flip=True)
    for flip, pixels in (("", kit.stack(out, "png")), ("_flip", kit.stack(out, "png")[:, :, ::-1])):
        tokens = model(prepared(pixels, IMAGENET, size), **call).last_hidden_state
        assert kit.distance(kit.stack(out, f"v_patches{flip}"), tokens[:, prefix:]) < 1e-5
        assert kit.distance(kit.stack(out, f"v_pooled{flip}"), tokens[:, 0] if prefix else tokens.mean(1)) < 1e-5


@pytest.mark.parametrize(
    ("kind", "asked", "expected"),
    [("ViTModel", "auto", "bf16"), ("SiglipVisionModel", "auto", "fp32"), ("SiglipVisionModel", "bf16", "bf16")],
)
def test_siglip_runs_in_bf16_only_when_asked(tmp_path, run, monkeypatch, kind, asked, expected):
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: True)
    out = run({"model": models.save(tmp_path / "m", build(kind, 8))}, precision=asked)
    assert [runtime["precisions"] for runtime in kit.manifest(out)["runtimes"]] == [{"v": expected}]


def mae_tokens(model, x, before_norm=False):
    """Every patch, put back in order after the library's own shuffle."""
    model.config.mask_ratio = model.embeddings.config.mask_ratio = 0.0
    if before_norm:
        model.layernorm = torch.nn.Identity()
    result = model(x, **GRID)
    return torch.take_along_dim(result.last_hidden_state[:, 1:], result.ids_restore[..., None], 1)


@torch.no_grad()
def test_shrinking_to_half_or_less_is_antialiased(tmp_path, run):
    model = build("Dinov2Model", 14)
    out = run({"model": models.save(tmp_path / "m", model), "size": 14}, "64x64")
    x = interpolate(prepared(kit.stack(out, "png"), IMAGENET), (14, 14), mode="bicubic", antialias=True)
    assert kit.distance(kit.stack(out, "v_patches"), model(x).last_hidden_state[:, 1:]) < 1e-4


@torch.no_grad()
def test_mae_is_neither_masked_nor_shuffled(tmp_path, run):
    model = build("ViTMAEModel", 8)
    spec = {"model": models.save(tmp_path / "m", model)}
    for change, before_norm in (({}, False), ({"final_norm": "repa"}, True)):
        out = run(spec | change)
        expected = mae_tokens(model, prepared(kit.stack(out, "png"), IMAGENET), before_norm)
        assert kit.distance(kit.stack(out, "v_patches"), expected) < 1e-5


@torch.no_grad()
def test_clip_through_transformers_and_open_clip(tmp_path, run):
    model = models.whole_clip()
    out = run({"model": models.save(tmp_path / "hf", model), "projected": True, "class_token": True})
    result = model.vision_model(prepared(kit.stack(out, "png"), OPENAI, (28, 56)), **GRID)
    assert kit.distance(kit.stack(out, "v_patches"), result.last_hidden_state) < 1e-5
    assert kit.distance(kit.stack(out, "v_pooled"), model.visual_projection(result.pooler_output)) < 1e-5

    import open_clip

    models.open_clip_folder(tmp_path / "oc", quick_gelu=True)
    for side in (32, 64):
        out = run({"model": f"open_clip:{tmp_path}/oc", "final_norm": "repa"}, side)
        model = open_clip.create_model(f"local-dir:{tmp_path}/oc", force_image_size=side * 7 // 8).eval()
        result = model.visual.forward_intermediates(
            prepared(kit.stack(out, "png"), OPENAI, side * 7 // 8), output_fmt="NLC"
        )
        assert kit.distance(kit.stack(out, "v_patches"), result["image_intermediates"][-1]) < 1e-5
        assert kit.distance(kit.stack(out, "v_pooled"), result["image_features"]) < 1e-5


@torch.no_grad()
def test_timm_from_the_hub_with_registers(tmp_path, run, hub):
    arguments = TIMM | {"patch_size": 14, "img_size": 70}
    model = models.shaken(timm.create_model("vit_small_patch14_reg4_dinov2", dynamic_img_size=True, **arguments))
    timm.models._hub.save_for_hf(model, tmp_path / "m", model_args=arguments, safe_serialization=True)
    hub.commit({path.name: path.read_bytes() for path in (tmp_path / "m").iterdir()})
    out = run({"model": "timm:hf-hub:own/name"})
    x = prepared(kit.stack(out, "png"), IMAGENET, (28, 56))
    assert kit.distance(kit.stack(out, "v_patches"), model.forward_features(x)[:, 5:]) < 1e-5
    assert kit.distance(kit.stack(out, "v_pooled"), model(x)) < 1e-5


@torch.no_grad()
def test_a_moco_v3_checkpoint(tmp_path, run):
    model = models.shaken(timm.create_model("vit_small_patch16_224", num_classes=0, dynamic_img_size=True, **TIMM))
    state = {f"module.base_encoder.{key}": x for key, x in model.state_dict().items()}
    state |= {f"module.momentum_encoder.{key}": x * 0 for key, x in model.state_dict().items()}
    torch.save(
        {"state_dict": state | {"module.base_encoder.head.0.weight": torch.ones(2, 2)}}, tmp_path / "moco.pth.tar"
    )
    spec = {
        "model": f"timm:vit_small_patch16_224/{tmp_path}/moco.pth.tar",
        "timm_arguments": TIMM,
        "class_token": "repa",
    }
    with pytest.raises(UsageError, match="set the family"):
        run(spec)
    with pytest.raises(UsageError, match="blocks.1"):
        run(spec | {"family": "mocov3", "timm_arguments": TIMM | {"depth": 1}})
    out = run(spec | {"family": "mocov3"})
    assert (
        kit.distance(kit.stack(out, "v_patches"), model.forward_features(prepared(kit.stack(out, "png"), IMAGENET)))
        < 1e-5
    )


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "facebook/vit-mae-base", "google/siglip-base-patch16-224"])
@torch.no_grad()
@pytest.mark.slow
def test_real_weights(run, real, name):
    import skimage.data

    images, siglip = (
        [Image.fromarray(skimage.data.astronaut()), Image.fromarray(skimage.data.coffee())],
        "siglip" in name,
    )

    def reference(pixels):
        if siglip:
            inputs = tf.AutoImageProcessor.from_pretrained(name)(list(pixels), return_tensors="pt")
            return tf.SiglipVisionModel.from_pretrained(name)(**inputs).last_hidden_state
        if "mae" in name:
            return mae_tokens(tf.ViTMAEModel.from_pretrained(name), prepared(pixels, IMAGENET))
        return tf.Dinov2Model.from_pretrained(name)(prepared(pixels, IMAGENET, 224)).last_hidden_state[:, 1:]

    out = run({"model": real(name)}, 224 if siglip else 256, images)
    expected = reference(kit.stack(out, "png"))
    assert kit.distance(kit.stack(out, "v_patches"), expected) < 1e-4
    out = run({"model": name, "store": "float16"}, 256, images, precision="bf16" if siglip else "auto")
    expected = reference(kit.stack(out, "png")) if siglip else expected
    assert np.median([kit.distance(*pair) for pair in zip(kit.stack(out, "v_patches"), expected, strict=True)]) < 0.03


@pytest.fixture
def vit_on_the_hub(tmp_path, hub):
    """With Google's pixel statistics, which are not its family's."""
    folder = models.save(tmp_path / "m", build("ViTModel", 8), tf.ViTImageProcessor())
    hub.commit({path.name: path.read_bytes() for path in folder.iterdir()})
    return {"vae": "none", "vision.v": "own/name", "image.size": 32}


def test_offline_a_file_that_is_not_cached_is_not_taken_for_absent(tmp_path, encode, vit_on_the_hub, monkeypatch):
    import huggingface_hub

    source = kit.write_tars(tmp_path / "in", 1, 2)
    for name in ("config.json", "model.safetensors"):  # as AutoModel fills a cache
        huggingface_hub.hf_hub_download("own/name", name)
    with monkeypatch.context() as offline:
        offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        with pytest.raises(UsageError, match="hf download own/name preprocessor_config.json"):
            encode(source, vit_on_the_hub)
    online = encode(source, vit_on_the_hub)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert kit.digests(encode(source, vit_on_the_hub)) == kit.digests(online)


def test_a_resumed_run_refuses_other_resolved_settings(tmp_path, encode, vit_on_the_hub):
    source = kit.write_tars(tmp_path / "in", 2, 2)
    out = encode(source, vit_on_the_hub, part=(0, 2))
    path = out / ".wdsprep/plans/000000.json"
    plan = json.loads(path.read_text())
    plan["columns"][0]["mean"] = IMAGENET[0]  # as an offline run of the first release resolved it
    path.write_text(json.dumps(plan))
    with pytest.raises(UsageError, match=r"v_patches.mean: stored \[0.485.*now \[0.5"):
        encode(source, vit_on_the_hub, out)


def test_the_hubs_cache_may_lie_below_a_folder_called_snapshots(tmp_path, encode, vit_on_the_hub, hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "snapshots/hf"))
    out = encode(kit.write_tars(tmp_path / "in", 1, 1), vit_on_the_hub)
    assert kit.manifest(out)["models"]["v"]["revision"] == hub.head


@torch.no_grad()
def test_openais_weights_get_quick_gelu_through_timm_too(tmp_path, run):
    model = models.shaken(timm.create_model("vit_base_patch32_clip_quickgelu_224", dynamic_img_size=True, **TIMM))
    model.pretrained_cfg = timm.models.get_pretrained_cfg("vit_base_patch32_clip_224.openai").to_dict()
    timm.models._hub.save_for_hf(model, tmp_path / "m", model_args=TIMM, safe_serialization=True)
    out = run({"model": f"timm:{tmp_path}/m"})
    expected = model.forward_features(prepared(kit.stack(out, "png"), OPENAI))[:, 1:]
    assert kit.distance(kit.stack(out, "v_patches"), expected) < 1e-5
    with_gelu = run({"model": f"timm:{tmp_path}/m", "timm_arguments": {"act_layer": "gelu"}})
    assert kit.distance(kit.stack(with_gelu, "v_patches"), expected) > 1e-4


def test_a_timm_model_that_is_not_on_the_hub_says_what_to_download(run):
    with pytest.raises(
        UsageError, match=r"download https://\S+ijepa\S+, name the file as timm:vit_huge_patch14_gap_224/FILE"
    ):
        run({"model": "timm:vit_huge_patch14_gap_224.in1k_ijepa"})
