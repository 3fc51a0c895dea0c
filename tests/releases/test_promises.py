"""What earlier releases stored, against today's code."""

import json
import shutil
import tarfile

import kit
import numpy as np
import pytest
from releases import record

import wdsprep
from wdsprep.dataset import layout
from wdsprep.dataset.migrations.views import recipe_as_today
from wdsprep.jobs.ledger import Ledger
from wdsprep.plan.merging import match
from wdsprep.plan.plan import load_plan
from wdsprep.plan.standing import Standing
from wdsprep.recipe.loading import going_on_from, load_recipe
from wdsprep.records import Unit, Version
from wdsprep.sources.base import Context, Listing
from wdsprep.storage import open_folder

VERSIONS = sorted(path.name.removesuffix(".tar.xz") for path in record.HERE.glob("*.tar.xz"))
since_remix = pytest.mark.parametrize("root", VERSIONS[1:], indirect=True)
since_format_2 = pytest.mark.parametrize("root", VERSIONS[2:], indirect=True)


@pytest.fixture(params=VERSIONS)
def root(request, tmp_path, hub):
    with tarfile.open(record.HERE / f"{request.param}.tar.xz") as tar:
        tar.extractall(tmp_path / "old", filter="data")
    record.serve_models(hub, tmp_path / "old")
    return tmp_path / "old"


def test_this_version_is_on_record():
    assert wdsprep.__version__ in VERSIONS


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


def go_on(root, name, **options):
    sources = [root / source for source in record.SOURCES]
    return wdsprep.prepare(sources, root / name, recipe=record.RECIPE, **record.OPTIONS, **options)


@pytest.mark.parametrize("name", ["even", "odd"])
def test_an_unfinished_run_goes_on_to_the_same_samples(root, name):
    done = kit.receipt_times(out := root / name)
    assert go_on(root, name).complete
    assert done.items() < kit.receipt_times(out).items()
    assert kit.manifest(out)["format_version"] == 2
    for ours, old in zip(wdsprep.Dataset(out), wdsprep.Dataset(root / "finished"), strict=True):
        assert [ours[x] for x in ("key", "txt", "cls")] == [old[x] for x in ("key", "txt", "cls")]
        assert old["json"].items() <= ours["json"].items()
        assert max(kit.distance(ours[x], old[x]) for x in ("latent", "latent_flip", "t_hidden")) < 0.01


def test_running_a_finished_job_again_changes_nothing(root):
    stored = kit.snapshot(root / "finished")
    assert go_on(root, "finished").complete
    assert {name: x for name, x in kit.snapshot(root / "finished").items() if x} == {
        name: x for name, x in stored.items() if x
    }


@pytest.mark.slow
def test_the_old_version_is_read_while_an_update_is_unfinished(root, monkeypatch):
    """Its shards have no index, and their successors' indexes take that name."""

    def read():
        return [(sample["key"], sample["txt"]) for sample in wdsprep.Dataset(root / "finished")]

    old, template = read(), {"source.caption_template": "new {caption}"}
    with monkeypatch.context() as stopped:
        stopped.setattr("wdsprep.plan.completion.finalize", lambda *arguments: False)
        assert not go_on(root, "finished", update=True, set=template).complete
    assert read() == old
    assert go_on(root, "finished", update=True, set=template).complete
    assert [caption for _, caption in read()] == [f"new {caption}".strip() for _, caption in old]


def test_a_run_whose_source_reads_otherwise_today_is_refused_and_an_update_mends_it(root, monkeypatch):
    """The files are the same, and the next release has corrected how it reads them."""
    monkeypatch.setattr(wdsprep, "__version__", "the next")
    monkeypatch.setattr(
        "wdsprep.pipeline.stages.captions._cleaned", lambda caption, _: caption.replace("caption 1", "CAPTION 1")
    )
    tar = root / "a.tar"
    stored = kit.snapshot(root / "even")
    with pytest.raises(wdsprep.UsageError, match="a.tar, the txt of .* 'caption 1', and is now 'CAPTION 1'.*--update"):
        go_on(root, "even")
    with pytest.raises(wdsprep.UsageError, match="All units must be encoded again, so name"):
        wdsprep.prepare(tar, root / "even", recipe=record.RECIPE, update=True, missing="keep", **record.OPTIONS)
    assert kit.snapshot(root / "even") == stored
    assert go_on(root, "even", update=True).complete
    assert kit.captions(root / "even") == [x.replace("caption 1", "CAPTION 1") for x in kit.captions(root / "finished")]


@since_remix
def test_views_captions_and_measures_open_whole(root, cli):
    for out in (root / "views", root / "remixed/train"):
        cli("verify", out)
        for ours, raw in zip(wdsprep.Dataset(out), kit.samples(out), strict=True):
            assert {"hi_latent", "mask_weights", "t_hidden_1", "caption_1.txt", "measures.json"} < raw.keys()
            for name, value in raw.items():
                np.testing.assert_array_equal(ours[name], value, name)


@pytest.mark.parametrize("root", ["0.2.0"], indirect=True)
def test_a_dataset_with_views_keeps_its_rules_when_it_gets_another_source(root, cli):
    """A photo with no mask, or with a mask of a slightly other shape, was skipped then."""
    mask = kit.saved(kit.picture(0, (50, 40)).convert("L"), "PNG")
    more = kit.write_tar(root / "more.tar", {"a.jpg": kit.jpeg(20), "b.jpg": kit.jpeg(21), "b-mask.png": mask})
    stored = kit.digests(root / "views")
    result = wdsprep.prepare(more, root / "views", recipe=record.VIEWS, **record.OPTIONS)
    assert (result.complete, result.skipped) == (True, {"no_view": 1, "other_aspect": 1})
    assert kit.digests(root / "views") == stored


@since_remix
def test_a_dataset_with_views_needs_no_pictures_for_a_recipe_that_only_adds_text(root):
    shutil.rmtree(root / "masked")
    recipe = record.VIEWS | {"text": record.VIEWS["text"] | {"u": record.VIEWS["text"]["t"]}}
    assert wdsprep.prepare(root / "views", root / "new", recipe=recipe, **record.OPTIONS).samples == 8
    for ours, old in zip(kit.samples(root / "new"), kit.samples(root / "views"), strict=True):
        np.testing.assert_array_equal(ours["mask_weights"], old["mask_weights"])
        assert "u_hidden" in ours


@pytest.mark.parametrize("view", [{"file": "a.png", "aligned": False}, {"file": "a.png"}, {"store": "weights"}])
def test_a_stored_view_keeps_its_meaning(view):
    unstated = dict.fromkeys(("file", "size", "buckets")) | {"aligned": True, "store": "latent"}
    old = {"image": {"background": [255, 255, 255]}, "views": {"v": unstated | view}}
    stored, call = load_recipe(recipe_as_today(old)), load_recipe({"views": {"v": view}})
    assert call.all_views() != stored.all_views() == going_on_from(stored, call).all_views()
    assert not going_on_from(stored, call).changes_from(stored)
    main, own = stored.all_views().values()
    assert (own.sizes, own.max_stretch, own.needs_file, main.spec.background) == (((256, 256),), 0, True, (255,) * 3)


@since_remix
def test_images_still_get_the_same_measures(root):
    wdsprep.prepare(root / "masked", root / "again", recipe=record.VIEWS, **record.OPTIONS)
    today, stored = (kit.stack(root / name, "measures.json") for name in ("again", "views"))
    assert [{name: x[name] for name in stored[0]} for x in today] == list(stored)


@since_remix
@pytest.mark.parametrize("world_size", [2, 1])
def test_the_state_of_a_mix_resumes_on_any_world_size(root, world_size):
    saved, loader = json.loads((root / "mix.json").read_text()), record.mix(root, world_size)
    loader.load_state_dict(saved["state"])
    assert record.draws(loader) == saved["rest"][str(world_size)] != []


@pytest.mark.parametrize("root", VERSIONS[:2], indirect=True)
@pytest.mark.parametrize(("size", "changed"), [(20480, []), (30720, [0])])
def test_an_object_that_was_planned_by_its_gcs_etag_goes_by_its_size(root, size, changed):
    name, out = "gs://bucket/a.tar", root / "even"
    etag = "20480 bytes, etag CKih16GjycICEAE="
    kit.edit_json(out / layout.plan_name(0), lambda x: x | {"units": [["tar", name, etag, *x["units"][0][3:]]]})
    kit.edit_json(out / layout.receipt_name(0), lambda x: x | {"identity": etag})
    plan = load_plan(folder := open_folder(str(out)))
    receipts, _ = Standing(plan, Ledger(folder)).sort_out()
    listing = Listing(print, units=[Unit("tar", name, Version("generation 1", size=size))])
    merged = match(plan.units, listing, receipts, Context(plan.recipe.source, plan.recipe.limits))
    assert (list(receipts), list(merged.changed)) == ([0], changed)


@since_format_2
def test_added_columns_and_a_takedown_stand(root, cli):
    assert "Good: 7 samples" in cli("verify", out := root / "changed").out
    assert wdsprep.prepare(root / "described", out, update=True, **record.OPTIONS).complete
    assert [(x["txt"], x["t_hidden"].shape[1]) for x in wdsprep.Dataset(out)] == [
        (caption, 8) for caption in kit.numbered([0, 1, 2, 3, 5, 6, 7])
    ]


@since_format_2
def test_an_unfinished_addition_goes_on(root):
    assert wdsprep.add(root / "half-added", set=record.ADDING, source=root / "described", **record.OPTIONS).complete
    ours = {sample["key"]: sample for sample in wdsprep.Dataset(root / "half-added")}
    for old in wdsprep.Dataset(root / "changed"):
        assert kit.distance(ours[old["key"]]["t_hidden"], old["t_hidden"]) < 0.01


@since_format_2
def test_clips_open_whole_and_an_unfinished_run_goes_on_to_the_same_ones(root, cli):
    cli("verify", root / "clips")
    assert wdsprep.prepare(root / "videos", root / "half-clips", recipe=record.CLIPS, **record.OPTIONS).complete
    stored = kit.samples(root / "clips")
    assert {sample["latent"].shape[1] for sample in stored} == {1, 2, 3}
    for ours, again, raw in zip(*map(wdsprep.Dataset, [root / "clips", root / "half-clips"]), stored, strict=True):
        np.testing.assert_array_equal(ours["latent"], raw["latent"])
        assert (again["key"], again["json"].get("clip")) == (raw["key"], raw["json"].get("clip"))
        assert kit.distance(again["latent"], raw["latent"]) < 0.01


@since_format_2
@pytest.mark.parametrize("name", record.READINGS)
def test_a_state_with_conditions_or_lengths_resumes_at_its_step(root, name):
    saved, loader = (
        json.loads((root / f"{name}.json").read_text()),
        wdsprep.Loader(root / name, **record.READINGS[name]),
    )
    loader.load_state_dict(saved["state"])
    assert record.shapes(loader) == saved["rest"] != []
