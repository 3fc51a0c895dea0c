"""The stored text against that of transformers 4.57 and diffusers 0.36, in an environment of their own.

The other tests take the installed pipeline for the truth, so they cannot see where it has drifted from the code that
the models were published with. wdsprep is run only through `prepare`.
"""

import json
import os
import pickle
import subprocess

import kit
import models
import pipelines
import pytest
import torch
from truth import published_form

PYTHON = kit.ROOT / ".venv/earlier/bin/python"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.truth,
    pytest.mark.skipif(not PYTHON.exists(), reason="`make test-truth` installs transformers 4"),
]

CAPTIONS = [
    "a cat",
    "",
    "a very long caption about a red fox, " * 140 + "and no more",
    'A SIGN THAT SAYS "OPEN"! Wow!!',
    "一只猫坐在写着“你好”的牌子旁边！",
    "It’s a “red” fox",
    "Fish &amp; chips &amp;amp; peas, cafÃ©",
    "<b>ﬁne</b>  ﬂowers\n\tin ＷＩＤＥ letters",
    "ΟΔΟΣ İstanbul \U00013000 \U000e0101 a\u200bb\u00a0c </s> d",
]
FIELDS = {"image.size": 64, "image.buckets": None, "views.control.file": "source.png", "source.caption": "caption"}
# For each column, its place among the results of `encode_prompt`, and that of the mask by which it is trimmed.
WHOLE, MASKED = {"prompt_hidden": (0, None)}, {"prompt_hidden": (0, 1)}
RESULTS = {
    "SD 1.5": WHOLE,
    "SDXL": WHOLE | {"prompt_pooled": (2, None)},
    "SD3": WHOLE | {"prompt_pooled": (2, None)},
    "FLUX.1": WHOLE | {"prompt_pooled": (1, None)},
    "FLUX.1 Kontext": WHOLE | {"prompt_pooled": (1, None)},
    "FLUX.2": WHOLE,
    "Qwen-Image": MASKED,
    "Qwen-Image-Edit": MASKED,
    "Qwen-Image-Edit Plus": MASKED,
    "Z-Image": WHOLE,
    "Sana": MASKED,
    "PixArt-Alpha": MASKED,
    "PixArt-Sigma": MASKED,
    "Lumina 2": MASKED,
    "HiDream": WHOLE | {"prompt2_hidden": (2, None), "prompt_pooled": (4, None)},
    "Chroma": WHOLE | {"prompt_mask": (2, None)},
    "AuraFlow": WHOLE,
    "HunyuanImage": MASKED | {"prompt2_hidden": (2, 3)},
    "Wan": WHOLE,
    "PRX": MASKED,
    "Wan I2V": WHOLE,
    "HunyuanVideo 1.5": MASKED | {"prompt2_hidden": (2, 3)},
    "HunyuanVideo 1.5 I2V": MASKED | {"prompt2_hidden": (2, 3)},
    "LTX": MASKED,
    "LTX Condition": MASKED,
    "CogVideoX": WHOLE,
    "CogVideoX I2V": WHOLE,
}
TOO_NEW = {"FLUX.2 Klein", "Qwen-Image 2.1", "Krea 2", "ERNIE-Image"}


def save_pipeline(folder, family):
    """The text encoders are saved in bf16, as most of the published ones are."""
    pipeline = pipelines.build(family)
    for name, part in pipeline.components.items():
        if name.startswith("text_encoder"):
            part.to(torch.bfloat16)
    pipeline.save_pretrained(folder)
    published_form.restate_pipeline(folder, family)
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("truth")


@pytest.fixture(scope="module")
def source(root):
    files = {}
    for n, caption in enumerate(CAPTIONS):
        files |= {f"{n}.{name}.png": kit.saved(kit.picture(n, (64, 64)), "PNG") for name in ("target", "source")}
        files[f"{n}.json"] = json.dumps({"caption": caption})
    return kit.write_files(root / "source", files)


@pytest.fixture(scope="module")
def earlier(root, source, request):
    """Gives the earlier libraries' results by name. One process makes them for all families that are to be tested."""
    calls = [item.callspec.params for item in request.session.items if hasattr(item, "callspec")]
    families = [family for family in RESULTS if any(call.get("family") == family for call in calls)]
    published_form.restate_tokenizer(models.save(root / "clip", models.clip_tokenizer()))
    job = {
        "captions": CAPTIONS,
        "pictures": [source / f"{n}.source.png" for n in range(len(CAPTIONS))],
        "pipelines": {family: save_pipeline(root / family, family) for family in families},
        "tokenizers": {"clip": root / "clip"},
    }
    (root / "results").mkdir()
    program = [PYTHON, kit.ROOT / "tests/truth/earlier.py", kit.write(root / "job.json", json.dumps(job, default=str))]
    subprocess.run([*program, root / "results"], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})

    def results(name):
        found = pickle.loads((root / "results" / name).read_bytes())
        if isinstance(found, str):
            pytest.fail(f"transformers 4 fails on {name}:\n{found}")
        return found

    return results


def expected_members(family, result):
    members = {}
    for column, (place, mask) in RESULTS[family].items():
        value = result[place][:, 0] if (family, column) == ("HiDream", "prompt2_hidden") else result[place][0]
        if mask is not None:
            value = value[result[mask][0].bool()]
        if family in ("Wan", "Wan I2V", "AuraFlow"):  # their padding is zeros
            value = value[value.any(1)]
        members[column] = value
    return members


def misses(ours, exact):
    if ours.shape != exact.shape:
        return f"has the shape {ours.shape} in place of {tuple(exact.shape)}"
    distance = kit.distance(ours, exact) if len(exact) else 0
    return None if distance < 1e-3 else f"is {distance:.2%} away"


def disagreements(family, out, results):
    found = []
    for sample, caption, result in zip(kit.samples(out), CAPTIONS, results, strict=True):
        for column, exact in expected_members(family, result).items():
            if miss := misses(sample[column], exact):
                found.append(f"{column} {miss} for {caption[:40]!r}")
    return found


def test_every_family_is_compared_unless_it_is_too_new():
    assert RESULTS.keys() | TOO_NEW == {*pipelines.BUILDERS, *pipelines.EDITORS, *pipelines.VIDEO}


@pytest.mark.parametrize("family", RESULTS)
def test_a_family_stores_the_text_of_transformers_4(root, encode, source, earlier, family):
    fields = FIELDS | {"model": root / family}
    if family.startswith("CogVideoX"):  # its I2V model takes no other size
        fields["image.size"] = "96x64"
    out = encode(source, fields, recipe=None)
    assert disagreements(family, out, earlier(family)) == []


@pytest.mark.parametrize("family", ["SD 1.5"])
def test_the_text_section_gives_a_pipelines_clip_the_same_tokens(root, encode, source, earlier, family):
    fields = {"vae.model": root / family, "text.clip.model": root / family}
    out = encode(source, FIELDS | fields, recipe="sd15")
    for ours, (exact, _) in zip(kit.stack(out, "clip_hidden"), earlier(family), strict=True):
        assert kit.distance(ours, exact[0]) < 1e-3


def test_a_scripts_recipe_keeps_the_tokens_of_a_clip_by_itself(root, encode, source, earlier, vae_path):
    fields = {"vae.model": vae_path, "text.clip.model": root / "clip", "filter.need_caption": False}
    out = encode(source, FIELDS | fields, recipe="cc12m-tokens")
    for ours, (*tokens, end) in zip(kit.stack(out, "clip_tokens"), earlier("clip"), strict=True):
        assert ours.tolist() == [*tokens[:39], *[end] * 40][:40]
