import json
import tarfile

import kit
import models
import pytest

import wdsprep
from wdsprep.dataset.columns import Column
from wdsprep.dataset.migrations.stored import column_as_today
from wdsprep.plan.plan import Plan

STATED = ("role", "axes", "view", "caption", "mirrors", "range_of")


def test_every_kind_of_column_is_inferred_as_it_would_be_stated(tmp_path, encode):
    """The encoders have names that look like outputs."""
    fields = {"image": {"size": 32, "flip": True, "keep": "jpg"}, "vae.store": "uint8", "source.store_labels": True}
    fields["text.latent_flip_mask"] = models.EVERY_KIND["clip text"][1](tmp_path / "text")
    fields["vision.my_range"] = {"model": models.EVERY_KIND["dino"][1](tmp_path / "vit"), "outputs": "patches,pooled"}
    entries = kit.manifest(encode(kit.write_tars(tmp_path / "in", 1, 1), fields))["columns"]
    assert len(entries) == 4 + 4 + 4 + 4
    for entry in entries.values():
        as_first_released = {name: value for name, value in entry.items() if name not in STATED}
        assert Column.from_json(column_as_today(as_first_released)).as_json() == entry
    assert [entries["latent_flip_range"][name] for name in ("mirrors", "range_of")] == ["latent_range", "latent_flip"]


@pytest.fixture
def old_plan():
    with tarfile.open(kit.ROOT / "tests/releases/0.1.0.tar.xz") as tar:
        return json.load(tar.extractfile("./even/.wdsprep/plans/000000.json"))


def test_the_first_releases_plan_gets_typed_versions(old_plan):
    plan = Plan.from_json(old_plan)
    assert [unit.version.basis for unit in plan.units] == ["local time", "digest", "digest", "local time", "digest"]
    assert not plan.is_derived
    assert Plan.from_json(json.loads(json.dumps(plan.as_json()))).as_json() == plan.as_json()


def test_the_first_releases_copied_encoders_become_kept_columns(old_plan):
    old_plan["copied"], old_plan["units"][0][0] = ["latent"], "prepared"
    copied = [column.name for column in Plan.from_json(old_plan).kept]
    assert copied == ["latent", "latent_flip", "latent_range", "latent_flip_range", "png", "json"]


def test_latents_are_decoded_with_the_first_releases_manifest_as_it_is_stored(tmp_path, encode):
    out = encode(kit.write_tars(tmp_path / "in", 1, 1))
    manifest, latent = kit.manifest(out) | {"format_version": 1}, kit.samples(out)[0]["latent"]
    for entry in manifest["columns"].values():
        for name in STATED:
            entry.pop(name, None)
    assert wdsprep.decode_latents(latent, manifest).equal(wdsprep.decode_latents(latent, out))
