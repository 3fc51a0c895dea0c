"""An update computes only what a change touches, and every other sample keeps its bytes."""

import itertools
import json
import os
import shutil
from collections import Counter

import kit
import models
import numpy as np
import pipelines
import pytest
import torch

import wdsprep
from wdsprep import UsageError
from wdsprep.pipeline.stock import Stock
from wdsprep.run.device.model import Model, count_samples

QUICK = {"device": "cpu", "precision": "fp32", "threads": 1, "workers": 1, "quiet": True}
PLAIN = {"vae": "none", "image.keep": "png", "source.unit_size": 4}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return models.encoder_fields("t5 text", tmp_path_factory.mktemp("t5")) | {"text.t.max_length": 12}


@pytest.fixture
def photos(tmp_path):
    return kit.write_files(tmp_path / "photos", kit.pairs(range(8)))


@pytest.fixture
def encoded(monkeypatch):
    """How many samples each model is given in this process, in its checks too. One that is only loaded has 0."""
    counts, load, run = Counter(), Model.__init__, Model.run

    def loading(self, encoder, *arguments):
        counts[encoder.name] += 0
        load(self, encoder, *arguments)

    def running(self, tensors):
        counts[self.encoder.name] += count_samples(tensors)
        return run(self, tensors)

    monkeypatch.setattr(Model, "__init__", loading)
    monkeypatch.setattr(Model, "run", running)
    return counts


def update(out, fields=None, **options):
    result = wdsprep.prepare(out=out, update=True, set=fields, **QUICK | options)
    assert result.complete, result
    return tuple(result.changes.values())


def by_name(out):
    return {json.loads(members["json"])["source_key"]: members for members in kit.stored_members(out)}


def differing(before, after):
    """The members that differ, for each sample that both have."""
    pairs = {name: (members, after[name]) for name, members in before.items() if name in after}
    found = {name: {x for x in old | new if old.get(x) != new.get(x)} for name, (old, new) in pairs.items()}
    return {name: members for name, members in found.items() if members}


def assert_like(ours, fresh):
    """The same samples in the same order, with the same counts."""
    for sample, other in zip(kit.samples(ours), kit.samples(fresh), strict=True):
        assert sample.keys() == other.keys()
        for name, value in sample.items():
            assert kit.distance(value, other[name]) < 2e-3 if isinstance(value, np.ndarray) else value == other[name]
    for name in ("notes", "skipped", "buckets", "runtimes", "recipe"):
        assert kit.manifest(ours)[name] == kit.manifest(fresh)[name]


@slow
def test_five_captions_of_a_thousand(tmp_path, encode, cli, t5, encoded, on_decoding):
    photos = kit.write_files(tmp_path / "photos", kit.pairs(range(1000)))
    out = encode(photos, t5, form="library")
    before, statistics, edited = by_name(out), kit.manifest(out)["latent_statistics"], [7, 300, 301, 640, 999]
    for number in edited:
        kit.write(photos / f"{number:05d}.txt", f"a photo of a dog {'a ' * edited.index(number)}")

    encoded.clear()
    layers = set()
    on_decoding(range(1000), lambda seed: (tmp_path / "decoded").touch())
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: layers.add(type(module).__name__)):
        said = cli("encode", "--out", out, "--update", "--device", "cpu", "--precision", "fp32").out
    assert "Samples: 0 added, 5 changed, 0 removed." in said
    assert "T5Attention" in layers and not any("Conv" in name for name in layers)
    assert encoded.keys() == {"t"} and 5 <= encoded["t"] <= 5 + 2 * 3  # with its check, on up to three
    assert not (tmp_path / "decoded").exists()

    after = by_name(out)
    assert list(after) == list(before)
    changed = {name: members - {"t_mask.npy"} for name, members in differing(before, after).items()}
    assert changed == {f"{number:05d}": {"txt", "t_tokens.npy", "t_hidden.npy"} for number in edited}
    for name, values in statistics.items():
        assert kit.manifest(out)["latent_statistics"][name] == pytest.approx(values)
    cli("verify", out, "--deep")


def test_every_kind_of_change_gives_what_a_fresh_run_gives(photos, encode, t5, encoded):
    kit.write(photos / "00000.txt", "a " * 40)  # it is cut, which still counts when it is not encoded again
    fields = t5 | {"source.unit_size": 4, "image.crop": "random", "vae.store": "uint8", "measure": True}
    before = by_name(out := encode(photos, fields))
    kit.write(photos / "00001.txt", "a dog")
    kit.write(photos / "00002.jpg", kit.jpeg(99))
    kit.write_files(photos, {"00002b.jpg": kit.jpeg(98), "00002b.txt": "a cat", "00002c.jpg": kit.jpeg(97)[:400]})
    (photos / "00005.jpg").unlink(), (photos / "00005.txt").unlink()
    assert update(out) == (2, 1, 2)
    assert differing(before, by_name(out)).keys() == {"00001", "00002"}
    assert not differing(before, by_name(out))["00001"] & {"latent.npy", "json", "measures.json"}
    assert_like(out, encode(photos, fields))
    assert kit.manifest(out)["notes"]["t_cut"] == 1
    encoded.clear()
    assert (update(out), encoded) == ((0, 0, 0), {})


@slow
def test_a_model_that_the_first_samples_do_not_need_is_loaded_and_checked_when_one_does(photos, encode, encoded):
    out = encode(photos, precision="bf16")
    before = by_name(out)
    kit.write(photos / "00007.jpg", kit.jpeg(99))
    encoded.clear()
    assert update(out, precision="bf16") == (1, 0, 1)
    assert 1 < encoded["latent"] < 8 and differing(before, by_name(out)).keys() == {"00007"}
    assert kit.distance(kit.stack(out)[-1], kit.stack(encode(photos))[-1]) < 0.05


@slow
def test_only_the_caption_or_the_view_that_changed_is_encoded(tmp_path, encode, t5, encoded):
    files = {}
    for n in range(5):
        files |= {f"{n}.jpg": kit.jpeg(n), f"{n}.json": json.dumps({"short": f"cat {n}", "long": f"a cat {n}"})}
        files |= {f"{n}.control.jpg": kit.jpeg(10 + n)} if n else {}
    source = kit.write_files(tmp_path / "in", files)
    fields = t5 | {"source.captions": ["short", "long"], "views.control": {"file": "control.jpg", "optional": True}}
    before = by_name(out := encode(source, fields))
    kit.write(source / "3.json", json.dumps({"short": "cat 3", "long": "a photo of a dog"}))
    kit.write(source / "4.control.jpg", kit.jpeg(99))
    encoded.clear()
    assert update(out) == (0, 2, 0) and encoded.keys() == {"t", "control_latent"}
    assert {name: members - {"t_mask_1.npy"} for name, members in differing(before, by_name(out)).items()} == {
        "3": {"json", "caption_1.txt", "t_tokens_1.npy", "t_hidden_1.npy"},
        "4": {"json", "control_latent.npy"},
    }
    assert_like(out, encode(source, fields))


def test_a_scorer_that_takes_all_captions_at_once_runs_again_for_any_of_them(tmp_path, encode):
    code = "import torch\nclass Length(torch.nn.Module):\n"
    code += "    def forward(self, pictures, captions): return torch.tensor([float(len(x)) for x in captions])"
    use = {"scorers.fit.use": f"{kit.write(tmp_path / 'own.py', code)}:Length"}
    source = kit.write_files(tmp_path / "in", {"0.jpg": kit.jpeg(0), "0.json": json.dumps({"a": "x", "b": "yy"})})
    out = encode(source, PLAIN | use | {"scorers.fit.with_caption": True, "source.captions": ["a", "b"]})
    kit.write(source / "0.json", json.dumps({"a": "x", "b": "longer"}))
    update(out, use)
    assert [(sample["fit"], sample["fit_1"]) for sample in kit.samples(out)] == [(1, 6)]


@slow
@pytest.mark.parametrize("family", ["FLUX.1", "Qwen-Image-Edit"])
def test_a_pipelines_states_follow_their_caption_and_their_control(tmp_path, encode, encoded, family):
    files, fields = kit.pairs(range(4)), {"model": pipelines.saved(tmp_path / "model", family), "image.size": 64}
    files["00000.txt"] = "a long way " * 400
    if is_editing := "Edit" in family:
        files |= {f"{n:05d}.control.jpg": kit.jpeg(10 + n) for n in range(4)} | {"00000.txt": "short"}
        fields |= {"views.control.file": "control.jpg", "prompt.empty_instruction": True}
    before = by_name(out := encode(source := kit.write_files(tmp_path / "in", files), fields, recipe=None))
    kit.write(source / "00001.txt", "make it red")
    encoded.clear()
    assert update(out) == (0, 1, 0) and encoded.keys() == {"prompt"}
    assert not any("empty" in name or "latent" in name for name in differing(before, by_name(out))["00001"])
    if is_editing:
        kit.write(source / "00002.control.jpg", kit.jpeg(99))
        update(out)
        assert {"prompt_hidden.npy", "prompt_empty_hidden.npy"} < differing(before, by_name(out))["00002"]
    else:
        assert any(name.endswith("_cut") for name in kit.manifest(out)["notes"])
    assert_like(out, encode(source, fields, recipe=None))


def test_a_sample_that_moves_to_another_unit_is_found_there(tmp_path, encode, on_decoding):
    photos = kit.write_files(tmp_path / "photos", kit.pairs([0, 30, 31, 32, 40, 41]))
    before = by_name(out := encode(photos, PLAIN))
    kit.write_files(photos, kit.pairs(range(1, 11)))
    on_decoding([0, 30, 31, 32, 40, 41], lambda seed: (tmp_path / "decoded").touch())
    assert update(out) == (10, 0, 0)
    assert "caption 31" not in (out / "shard-000000.tar").read_text("latin1")
    assert not differing(before, by_name(out)) and not (tmp_path / "decoded").exists()


def test_a_new_template_encodes_every_caption_and_no_picture(photos, encode, t5, encoded):
    before, template = by_name(out := encode(photos, t5)), {"source.caption_template": "a dog {caption}"}
    with pytest.raises(UsageError, match="or add --update to encode the captions"):
        encode(photos, t5 | template, out)
    encoded.clear()
    assert update(out, template) == (0, 8, 0) and encoded.keys() == {"t"}
    assert_like(out, encode(photos, t5 | template))
    encode(photos, t5, out, update=True)  # the first command does not take the template away
    assert encode.result.changes["changed"] == 0
    update(out, {"source.caption_template": None})
    assert not any("latent.npy" in members or "txt" in members for members in differing(before, by_name(out)).values())


def test_a_template_gives_captions_to_a_set_that_had_none(tmp_path, encode):
    out = encode(kit.write_files(tmp_path / "dog", {f"{n}.jpg": kit.jpeg(n) for n in range(2)}), PLAIN)
    assert update(out, {"source.caption_template": "a sks {class}"}) == (0, 2, 0)
    assert kit.captions(out) == ["a sks dog"] * 2


def test_an_edited_table_changes_adds_and_removes_its_samples(tmp_path, photos, encode, cli):
    def write_table(captions):
        return kit.write(tmp_path / "a.csv", "key,text\n" + "".join(f"{n:05d},{x}\n" for n, x in captions.items()))

    fields = PLAIN | {"join.table": write_table({0: "a", 1: "b", 6: "c"}), "join.on": "key", "join.caption": "text"}
    before = by_name(out := encode(photos, fields))
    write_table({0: "a", 1: "better", 7: "d"})
    assert "a.csv" in cli("inspect", out).out.splitlines()[-1]
    with pytest.raises(UsageError, match="another joined table.*add --update"):
        encode(photos, fields, out)
    assert update(out) == (1, 1, 1)
    assert (kit.captions(out), differing(before, by_name(out))) == (["a", "better", "d"], {"00001": {"txt"}})


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"source.caption": "nowhere"}, "found no captions in nowhere"),
        ({"source.caption_template": "{nothing}"}, "missing_field"),
        ({"source.captions": 2}, "another recipe"),
        ({"image.size": 16}, "another recipe"),
        ({"source.captoin": "txt"}, "did you mean caption"),
    ],
)
def test_a_wrong_flag_beside_an_update_changes_nothing(photos, encode, fields, error):
    stored = kit.snapshot(out := encode(photos, PLAIN))
    with pytest.raises(UsageError, match=error):
        update(out, fields)
    assert kit.snapshot(out) == stored


def test_a_named_recipe_that_leaves_a_template_out_does_not_remove_it(photos, encode):
    recipe = {"vae": "none", "image": {"size": 8}}
    out = encode(photos, {"source.caption_template": "x {caption}"}, recipe=recipe)
    with pytest.raises(UsageError, match="another recipe"):
        update(out, recipe=recipe)


def test_new_captions_need_all_sources(tmp_path, encode):
    out = encode(tars := sorted(kit.write_tars(tmp_path / "in", 2, 1).iterdir()), PLAIN)
    with pytest.raises(UsageError, match="001.tar must be read too"):
        update(out, {"source.caption_template": "x {caption}"}, sources=tars[0])


def test_the_stored_sources_follow_a_move_and_ask_about_what_is_gone(tmp_path, photos, encode, cli):
    tar = kit.write_tar(tmp_path / "more.tar", kit.pairs([20]))
    out = encode([photos, tar], PLAIN)
    moved = shutil.copytree(photos, tmp_path / "copy")
    assert update(out, sources=moved) == (0, 0, 0)
    kit.write(moved / "00001.txt", "edited")
    assert update(out) == (0, 1, 0)
    tar.unlink()
    with pytest.raises(UsageError, match="1 sample of .*more.tar"):
        update(out)
    assert update(out, missing="drop") == (0, 0, 1)
    shutil.rmtree(moved)
    assert "name where that is now" in cli("encode", "--out", out, "--update", status=2).err
    assert "name the sources" in cli("encode", "--out", tmp_path / "new", "--update", status=2).err
    assert "name at least one source" in cli("encode", "--out", out, status=2).err


def test_a_limit_stays_unless_the_sources_are_named(photos, encode):
    out = encode(photos, PLAIN | {"limit": 3})
    assert (update(out), update(out, sources=photos)) == ((0, 0, 0), (5, 0, 0))


@pytest.mark.parametrize("path", ["filter.use", "custom.c.use", "source.download.private_hosts", "pipe:"])
def test_a_plan_is_no_consent(tmp_path, photos, encode, path):
    ran = tmp_path / "ran"
    code = f"import torch\nopen({str(ran)!r}, 'w').close()\nkeep = bool\nNet = lambda: torch.nn.Conv2d(3, 1, 8, 8)"
    file, tar = kit.write(tmp_path / "own.py", code), kit.write_tar(tmp_path / "a.tar", kit.pairs([0]))
    values = {"filter.use": [f"{file}:keep"], "custom.c.use": f"{file}:Net", "source.download.private_hosts": True}
    named = {path: values[path]} if path in values else {}
    out = encode(photos if named else f"pipe:touch {ran}; cat {tar}", PLAIN | named)
    ran.unlink(missing_ok=True)
    kit.write(photos / "00001.txt", "edited")
    with pytest.raises(UsageError, match=f"if you trust .*{path}=" if named else "name where that is now"):
        update(out)
    assert not ran.exists()
    assert not named or update(out, named) == (0, 1, 0)


def test_a_dry_run_lists_the_samples_and_runs_no_model(photos, encode, cli, t5, encoded):
    stored = kit.snapshot(out := encode(photos, t5 | {"source.unit_size": 4}))
    kit.write_files(photos, kit.pairs([50]) | {"00001.txt": "a dog"})
    (photos / "00006.jpg").unlink(), (photos / "00006.txt").unlink()
    encoded.clear()
    assert cli("encode", "--out", out, "--update", "--dry-run").out.splitlines()[-6:] == [
        f"  added: 00050 in {photos}",
        f"  changed: 00001 in {photos}",
        f"  removed: 00006 in {photos}",
        "Samples: 1 added, 1 changed, 1 removed.",
        "Models that would run: latent on 1 sample, t on 2 samples.",
        "Nothing was written.",
    ]
    assert (kit.snapshot(out), encoded) == (stored, {})


def test_inspect_and_verify_say_when_local_sources_have_changed(tmp_path, photos, encode, cli):
    out = encode([photos, kit.write_tars(tmp_path / "tars", 2, 1)], PLAIN)
    os.utime(photos / "00001.txt")

    def remarks():
        found = json.loads(cli("inspect", out, "--json").out)["remarks"]
        assert all(line in cli(command, out).out for line in found for command in ("inspect", "verify"))
        return "".join(found)

    assert not remarks()
    kit.write(photos / "00001.txt", "edited")
    (tmp_path / "tars/001.tar").unlink()
    assert remarks() == (
        f"Changed since the dataset was made: {photos}, {tmp_path}/tars/001.tar. "
        f"To follow, run: wdsprep encode --out {out} --update"
    )
    update(out, missing="drop")
    assert not remarks()


def test_a_damaged_member_is_computed_again(photos, encode):
    before = by_name(out := encode(photos, PLAIN))
    shard, png = out / "shard-000000.tar", before["00002"]["png"]
    shard.write_bytes(shard.read_bytes().replace(png, png[:-20] + bytes(20)))
    kit.write(photos / "00001.txt", "edited")
    update(out)
    assert differing(before, by_name(out)) == {"00001": {"txt"}}


@slow
def test_a_repair_does_not_reuse_wrong_values_that_have_their_checksums(photos, encode, cli, monkeypatch):
    run = Model.run
    with monkeypatch.context() as faulty_device:
        faulty_device.setattr(Model, "run", lambda *arguments: {name: -x for name, x in run(*arguments).items()})
        out = encode(photos, form="library")
    cli("verify", out, "--deep", "--repair", status=1)
    with pytest.raises(UsageError, match="middle of a change"):
        wdsprep.Dataset(out)
    assert update(out) == (0, 8, 0)
    cli("verify", out, "--deep")
    assert len(wdsprep.Dataset(out)) == 8 and not (out / ".wdsprep/condemned.json").exists()


def test_a_dataset_made_from_another_encodes_only_the_captions_that_differ(tmp_path, photos, encode, t5, encoded):
    old, new = encode(photos, t5), tmp_path / "new"
    table = kit.write(
        tmp_path / "a.csv", "key,text\n" + "".join(f"{n:05d},caption {n}\n" for n in range(7)) + "00007,a dog"
    )
    encoded.clear()
    wdsprep.prepare(old, new, set={"join.table": table, "join.on": "key", "join.caption": "text"}, **QUICK)
    assert encoded.keys() == {"t"} and encoded["t"] <= 4  # that caption, the empty one, and a check
    assert differing(by_name(old), by_name(new)).keys() == {"00007"}


@slow
def test_a_dataset_made_from_another_follows_it_by_sample(tmp_path, photos, encode, t5, encoded):
    old, new = encode(photos), tmp_path / "new"
    wdsprep.prepare(old, new, set=t5, **QUICK)
    before = by_name(new)
    kit.write(photos / "00005.txt", "a dog")
    update(old)
    encoded.clear()
    assert update(new) == (0, 1, 0) and encoded["t"] <= 4
    assert differing(before, by_name(new)).keys() == {"00005"}


def test_a_stock_reaches_the_other_ranks_as_it_is():
    stock = Stock(location="a", digest="b", runtime=None, encoders={"t"}, units={2, 1})
    assert Stock.model_validate(json.loads(json.dumps(stock.model_dump()))) == stock


@slow
def test_two_ranks_update_by_sample(photos, encode, t5):
    before = by_name(out := encode(photos, t5 | {"source.unit_size": 2}))
    kit.write_files(photos, {f"{n:05d}.txt": f"a dog {n}" for n in (1, 3, 5)} | {"00007.jpg": kit.jpeg(99)})
    said = kit.finish(kit.start("--out", out, "--update", "--device=cpu", "--threads=1", launcher=kit.ranks(2)))
    assert "Samples: 1 added, 3 changed, 1 removed." in said
    changed = differing(before, by_name(out))
    assert [name for name, members in changed.items() if "latent.npy" in members] == ["00007"] and len(changed) == 4


def read_whole(location, cache=None):
    """Each sample's caption and pixels, which the Loader and Dataset must agree on."""
    samples = {x["txt"]: x["png"].numpy().tobytes() for x in wdsprep.Dataset(location, cache_dir=cache)}
    loader = wdsprep.Loader(location, 1, cache_dir=cache and cache / "loader")
    assert {x["txt"][0]: x["png"][0].numpy().tobytes() for x in loader} == samples
    return samples


def change_much(photos):
    kit.write_files(photos, {"00001.txt": "edited", "00002.jpg": kit.jpeg(99)} | kit.pairs([50]))
    for name in kit.pairs(range(4, 8)):
        (photos / name).unlink()


@slow
def test_a_kill_at_each_step_leaves_one_version_whole(tmp_path, photos, encode, cli):
    before = encode(photos, PLAIN | {"source.unit_size": 2})
    change_much(photos)
    update(calm := shutil.copytree(before, tmp_path / "calm"))
    versions, seen = [read_whole(before), read_whole(calm)], []
    for step in itertools.count():
        out = shutil.copytree(before, tmp_path / f"killed-{step}")
        if not kit.die_at(step, lambda out=out: update(out)):
            break
        seen.append(versions.index(read_whole(out)))
        if (out / ".wdsprep/changing").exists():
            assert "A change is unfinished" in cli("verify", out, status=1).out
        update(out)
        assert (kit.digests(out), kit.manifest(out)) == (kit.digests(calm), kit.manifest(calm))
        assert not list(out.glob(".wdsprep/aside/*"))
    assert seen == sorted(seen) and set(seen) == {0, 1}


@slow
def test_an_update_that_fails_in_a_bucket_leaves_the_old_version(tmp_path, photos, encode, bucket, proxy):
    encode(photos, PLAIN | {"source.unit_size": 2}, bucket.url)
    old = read_whole(bucket.url, tmp_path / "first")
    change_much(photos)
    proxy.rule = lambda method, path: 403 if method == "PUT" and path.endswith("sizes.json") else None
    assert not wdsprep.prepare(out=bucket.url, update=True, **QUICK).complete
    proxy.rule = lambda method, path: None
    assert read_whole(bucket.url, tmp_path / "second") == old
    assert update(bucket.url) == (2, 1, 5)
    assert read_whole(bucket.url, tmp_path / "third") == read_whole(encode(photos, PLAIN))
    assert not bucket.client.find(f"{bucket.url}/.wdsprep/aside")
