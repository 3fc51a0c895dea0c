"""What earlier releases offered and stored, against today's code."""

import json
import tarfile

import kit
import numpy as np
import pytest
from releases import record

import wdsprep

VERSIONS = sorted(path.stem for path in record.HERE.glob("*.json"))
since_remix = pytest.mark.parametrize("root", VERSIONS[1:], indirect=True)


@pytest.fixture(params=VERSIONS)
def root(request, tmp_path, hub):
    with tarfile.open(record.HERE / f"{request.param}.tar.xz") as tar:
        tar.extractall(tmp_path / "old", filter="data")
    record.serve_models(hub, tmp_path / "old")
    return tmp_path / "old"


def test_this_version_is_on_record():
    assert wdsprep.__version__ in VERSIONS


@pytest.mark.parametrize("version", VERSIONS)
def test_no_public_name_or_default_has_gone(version):
    assert set(json.loads((record.HERE / f"{version}.json").read_text())) - set(record.surface()) == set()


def test_a_finished_dataset_opens_whole(root, cli, tmp_path):
    out = root / "finished"
    assert "Good: 10 samples" in cli("verify", out).out
    for ours, raw in zip(wdsprep.Dataset(out), kit.samples(out), strict=True):
        low, high = raw["latent_range"].T[..., None, None]
        np.testing.assert_allclose(ours["latent"], low + raw["latent"] / 255 * (high - low), atol=1e-6)
        np.testing.assert_array_equal(ours["t_hidden"], raw["t_hidden"])
        assert [ours[name] for name in ("key", "txt", "cls", "json")] == [raw[x] for x in ("key", "txt", "cls", "json")]
    assert wdsprep.decode_latents(ours["latent"], out).shape == (3, 8, 8)
    assert wdsprep.prepare(out, tmp_path / "copy", **record.OPTIONS).samples == 10


def test_a_loaders_state_resumes_at_its_step(root):
    saved, loader = json.loads((root / "loader.json").read_text()), wdsprep.Loader(root / "finished", **record.READING)
    loader.load_state_dict(saved["state"])
    assert record.plain(loader) == saved["rest"] != []


@pytest.mark.parametrize("name", ["even", "odd"])
def test_an_unfinished_run_goes_on_to_the_same_samples(root, name):
    done = kit.receipt_times(out := root / name)
    result = wdsprep.prepare([root / source for source in record.SOURCES], out, recipe=record.RECIPE, **record.OPTIONS)
    assert result.complete
    assert done.items() < kit.receipt_times(out).items()
    for ours, old in zip(wdsprep.Dataset(out), wdsprep.Dataset(root / "finished"), strict=True):
        assert [ours[x] for x in ("key", "txt", "cls", "json")] == [old[x] for x in ("key", "txt", "cls", "json")]
        assert max(kit.distance(ours[x], old[x]) for x in ("latent", "latent_flip", "t_hidden")) < 0.01


@since_remix
def test_views_captions_and_measures_open_whole(root, cli):
    for out in (root / "views", root / "remixed/train"):
        cli("verify", out)
        for ours, raw in zip(wdsprep.Dataset(out), kit.samples(out), strict=True):
            assert {"hi_latent", "mask_weights", "t_hidden_1", "caption_1.txt", "measures.json"} < raw.keys()
            for name, value in raw.items():
                np.testing.assert_array_equal(ours[name], value, name)


@since_remix
def test_images_still_get_the_same_measures(root):
    wdsprep.prepare(root / "masked", root / "again", recipe=record.VIEWS, **record.OPTIONS)
    assert list(kit.stack(root / "again", "measures.json")) == list(kit.stack(root / "views", "measures.json"))


@since_remix
@pytest.mark.parametrize("name", ["half-remixed", "anew"])
def test_a_remix_comes_to_the_same_bytes(root, name):
    assert wdsprep.remix(root / "views", root / name, **record.REMIXING).complete
    for side in ("train", "val"):
        assert kit.digests(root / name / side) == kit.digests(root / "remixed" / side) != {}


@since_remix
@pytest.mark.parametrize("world_size", [2, 1])
def test_the_state_of_a_mix_resumes_on_any_world_size(root, world_size):
    saved, loader = json.loads((root / "mix.json").read_text()), record.mix(root, world_size)
    loader.load_state_dict(saved["state"])
    assert record.draws(loader) == saved["rest"][str(world_size)] != []
