"""Several views and captions of a sample, against the members as tests/support/kit.py reads them."""

import itertools
import json
import shutil
from collections import Counter

import kit
import numpy as np
import pipelines
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wdsprep
from wdsprep import Loader, UsageError
from wdsprep.loader.collate.choices import Choices, Draws

pytestmark = pytest.mark.filterwarnings("ignore:.*no class names")

TEXTS = ["txt", "caption_1.txt", "caption_2.txt"]
SUFFIXES = ["", "_1", "_2"]
LATENTS = ["latent", "hi_latent", "control_latent"]


def stored(dataset):
    return {sample["key"]: sample for sample in kit.samples(dataset)}


def values(sample, name):
    low, high = sample[f"{name}_range"].T[..., None, None]
    return low + sample[name] / 255 * (high - low)


def each_sample(batches):
    for batch in batches:
        for at in range(len(batch["key"])):
            yield {name: column[at] for name, column in batch.items()}


def plain(batches):
    return [{name: value.tolist() if torch.is_tensor(value) else value for name, value in x.items()} for x in batches]


def test_dataset_gives_every_member(faceted):
    for ours, raw in zip(wdsprep.Dataset(faceted), kit.samples(faceted), strict=True):
        assert ours.keys() == {name for name in raw if not name.endswith("_range")}
        for name, value in ours.items():
            if "latent" in name:
                np.testing.assert_allclose(value, values(raw, name), atol=1e-6)
            elif name.endswith("png"):
                np.testing.assert_array_equal(value.permute(1, 2, 0), raw[name])
            else:
                np.testing.assert_equal(np.asarray(value), np.asarray(raw[name]), name)


def test_a_view_comes_as_the_latent_in_buckets_of_its_own(faceted):
    raw = stored(faceted)
    pairs = {(x["latent"].shape, x["hi_latent"].shape) for x in raw.values()}
    assert len(pairs) > max(map(len, map(set, zip(*pairs, strict=True)))), "neither size may decide the other"

    loader = Loader(faceted, 3, view="hi", columns=["latent", "latent_flip", "json"], every_sample=True)
    assert len(loader) == sum(-(-count // 3) for count in Counter(x["hi_latent"].shape for x in raw.values()).values())
    samples = [sample for sample in each_sample(loader) if not sample["repeated"]]
    assert sorted(sample["key"] for sample in samples) == sorted(raw)
    for sample in samples:
        for suffix in ("", "_flip"):
            expected = values(raw[sample["key"]], f"hi_latent{suffix}")
            np.testing.assert_allclose(sample[f"latent{suffix}"], expected, atol=1e-6)
    assert "hi_latent" not in Loader(faceted, 1, view="hi").columns
    assert Loader(faceted, 1, view="hi", columns=["hi_latent"]).columns == ["latent"]
    assert plain(Loader(faceted, 2, view="image")) == plain(Loader(faceted, 2))


def test_a_view_of_one_size_needs_no_buckets(faceted):
    (batch,) = Loader(faceted, 24, view="small", columns=["latent"])
    assert batch["latent"].shape == (24, 8, 2, 2)


@pytest.mark.parametrize("where", ["as encoded", "without indexes", "remixed", "on a server"])
def test_every_view_of_a_mixs_batch_has_one_shape(faceted, tmp_path, serve, cli, where):
    other = tmp_path / "other"
    if where == "remixed":
        wdsprep.remix([faceted], other, shuffle=1, shard_samples=10, quiet=True)
    else:
        shutil.copytree(faceted, other)
    if where == "without indexes":
        shutil.rmtree(other / "index")
    else:
        cli("verify", other)
    raw, path = [stored(faceted), stored(other)], serve(other) if where == "on a server" else other
    batches = list(Loader([faceted, path], 3, every_sample=True, cache_dir=tmp_path / "cache"))
    assert all(torch.is_tensor(x[name]) for x in batches for name in [*LATENTS, "mask_weights", "ref.png"])
    for sample in each_sample(batches):
        if not sample["repeated"]:
            expected = values(raw[sample["dataset"]].pop(sample["key"]), "hi_latent")
            np.testing.assert_allclose(sample["hi_latent"], expected, atol=1e-6)
    assert raw == [{}, {}]


def test_verify_finds_wrong_counts_of_the_views_sizes(faceted, tmp_path, cli):
    copy = shutil.copytree(faceted, tmp_path / "copy", ignore=shutil.ignore_patterns(".wdsprep"))
    manifest = kit.manifest(copy)
    manifest["shards"][0]["view_buckets"].popitem()
    kit.write(copy / "manifest.json", json.dumps(manifest))
    said = cli("verify", copy, status=1)
    assert "the sizes of its views" in said.out + said.err


def test_a_flip_takes_all_views_and_dropout_all_captions(faceted):
    raw, flags = stored(faceted), set()
    loader = Loader(faceted, 2, flip=True, caption_dropout=0.4, every_sample=True)
    empty = dict(np.load(faceted / "empty-caption.npz")) | dict.fromkeys(TEXTS, "")
    for sample in each_sample(loader):
        own, flipped, dropped = raw[sample["key"]], bool(sample["flipped"]), bool(sample["dropped"])
        flags.add((flipped, dropped))
        for name in LATENTS:
            np.testing.assert_allclose(sample[name], values(own, name + "_flip" * flipped), atol=1e-6)
        step = -1 if flipped else 1
        np.testing.assert_array_equal(sample["mask_weights"], own["mask_weights"][..., ::step])
        np.testing.assert_array_equal(sample["ref.png"].permute(1, 2, 0), own["ref.png"][:, ::step])
        text = empty if dropped else own
        for caption, suffix in zip(TEXTS, SUFFIXES, strict=True):
            mask = sample[f"t_mask{suffix}"].bool()
            assert (sample[caption], len(mask)) == (text[caption], 24)
            np.testing.assert_array_equal(sample[f"t_hidden{suffix}"][mask], text[f"t_hidden{suffix}"])
            np.testing.assert_array_equal(sample[f"t_tokens{suffix}"][mask], text[f"t_tokens{suffix}"])
            np.testing.assert_array_equal(sample[f"u_pooled{suffix}"], text[f"u_pooled{suffix}"])
    assert len(flags) == 4


def test_each_view_draws_noise_of_its_own_whichever_are_read(faceted):
    def noise(columns, **options):
        loaders = [Loader(faceted, 1, columns=columns, draw=draw, **options) for draw in (False, True)]
        found = {name: [] for name in columns}
        for (moments, drawn), name in itertools.product(zip(*loaders, strict=True), columns):
            mean, std = moments[name].chunk(2, 1)
            found[name] += ((drawn[name] - mean) / std).flatten().tolist()
        return found

    both = noise(["latent", "control_latent"])
    assert abs(np.corrcoef(both["latent"], both["control_latent"])[0, 1]) < 0.1
    assert abs(np.std(both["control_latent"]) - 1) < 0.1
    assert noise(["latent"])["latent"] == both["latent"]
    assert noise(["latent"], view="control")["latent"] == both["control_latent"]


@pytest.mark.parametrize("pad", ["max_length", "longest"])
def test_a_drawn_caption_comes_with_its_own_encodings(faceted, pad):
    raw, empty = stored(faceted), np.load(faceted / "empty-caption.npz")
    columns = ["txt", "t_hidden", "u_pooled", "u_tokens"]
    batches = list(
        Loader(faceted, 4, columns=columns, caption_weights=[1, 1, 1], caption_dropout=0.2, pad=pad, every_sample=False)
    )
    assert all(
        batch["t_mask"][:, -1].any() if pad == "longest" else batch["t_mask"].shape[1] == 24 for batch in batches
    )
    for sample in each_sample(batches):
        own, number = raw[sample["key"]], sample["caption_index"]
        assert sample["txt"] == ("" if sample["dropped"] else own[TEXTS[number]])
        text, suffix = (empty, "") if sample["dropped"] else (own, SUFFIXES[number])
        np.testing.assert_array_equal(sample["t_hidden"][sample["t_mask"].bool()], text[f"t_hidden{suffix}"])
        np.testing.assert_array_equal(sample["u_pooled"], text[f"u_pooled{suffix}"])
        np.testing.assert_array_equal(sample["u_tokens"], text[f"u_tokens{suffix}"])
    assert {int(sample["caption_index"]) for sample in each_sample(batches)} == {0, 1, 2}
    assert not [x for x in Loader(faceted, 1, caption_weights=[1, 1, 1]).columns if "_1" in x or "_2" in x]


def test_captions_are_drawn_at_their_weights_among_those_that_a_sample_has(faceted):
    weights, raw, drawn = np.array([1, 3, 6]), stored(faceted), {}
    loader = Loader(faceted, 24, view="small", columns=["latent", "txt"], caption_weights=weights)
    for sample in each_sample(batch for _ in range(200) for batch in loader):
        has = tuple(bool(raw[sample["key"]][name]) for name in TEXTS)
        drawn.setdefault(has, []).append(int(sample["caption_index"]))
    assert set(drawn.pop((False, False, False))) == {0}
    assert len(drawn) == 3
    for has, numbers in drawn.items():
        shares = weights * has / (weights * has).sum()
        errors = np.sqrt(shares * (1 - shares) / len(numbers))
        assert (np.abs(np.bincount(numbers, minlength=3) / len(numbers) - shares) <= 4 * errors).all()


@given(st.lists(st.tuples(st.booleans(), st.sampled_from([0, 1e-9, 0.5, 1])), min_size=1), st.integers(0, 99))
def test_neither_a_missing_caption_nor_a_weightless_one_is_drawn_while_there_is_another(captions, seed):
    is_present, weights = zip(*captions, strict=True)
    draws = Draws(Choices(False, False, 0, 0, 0, "longest", None, weights), 50, [seed])
    present = set(np.flatnonzero(is_present))
    assert set(draws.captions(np.array([is_present] * 50))) <= (
        present & set(np.flatnonzero(weights)) or present or {0}
    )


def test_drawing_captions_changes_no_other_draw(faceted):
    options = {"columns": ["latent", "txt"], "flip": True, "draw": True, "caption_dropout": 0.3}
    with_weights, without = Loader(faceted, 2, caption_weights=[1, 1, 1], **options), Loader(faceted, 2, **options)
    for ours, theirs in zip(plain(with_weights), plain(without), strict=True):
        assert [ours[x] == theirs[x] for x in ("key", "latent", "flipped", "dropped")] == [True] * 4


def test_a_mix_takes_a_dataset_with_fewer_captions(faceted, trio):
    loader = Loader([trio[0], faceted], 1, columns=["txt"], caption_weights=[0, 1, 1])
    drawn = {(int(batch["dataset"]), int(batch["caption_index"])) for batch in loader if batch["txt"][0]}
    assert drawn == {(0, 0), (1, 1), (1, 2)}


@settings(max_examples=4)
@given(st.sampled_from([None, "hi"]), st.integers(1, 3), st.integers(1, 3), st.integers(0, 99))
def test_a_state_repeats_the_draws_on_any_number_of_ranks(faceted, view, old, new, seed):
    options = {"view": view, "caption_weights": [1, 2, 3], "flip": True, "draw": True, "caption_dropout": 0.3}
    options |= {"columns": ["latent", "control_latent", "txt"], "every_sample": True, "seed": seed, "window": 2}

    def ranks(count):
        return [Loader(faceted, 3, rank=rank, world_size=count, **options) for rank in range(count)]

    def contents(batches):
        return [json.dumps(batch) for batch in plain(batches) if not all(batch["repeated"])]

    whole, before, first = sorted(contents(ranks(1)[0])), [], ranks(old)
    for step in zip(*first, strict=True):
        before += contents(step)
        resumed = ranks(new)
        for loader in resumed:
            loader.load_state_dict(first[0].state_dict())
        assert sorted(before + contents(itertools.chain(*resumed))) == whole


def test_only_the_views_that_are_read_decide_the_buckets(faceted):
    sizes = Counter(x["hi_latent"].shape for x in stored(faceted).values())
    by_hi = Loader(faceted, 5, columns=["hi_latent", "txt", "json"], every_sample=True)
    assert len(by_hi) == sum(-(-count // 5) for count in sizes.values())
    assert all(torch.is_tensor(batch["hi_latent"]) for batch in by_hi)
    for columns in (["txt", "t_hidden", "json"], ["small_latent"]):
        (batch,) = Loader(faceted, 24, columns=columns)
        assert len(set(batch["key"])) == 24


def test_a_state_goes_on_with_the_unseen_samples_in_another_view(faceted):
    first = Loader(faceted, 2, columns=["latent"], every_sample=True)
    before, state = list(itertools.islice(first, 5)), first.state_dict()
    alike = Loader(faceted, 2, columns=["latent", "mask_weights"], view="control", every_sample=True)
    other = Loader(faceted, 2, columns=["latent"], view="hi", every_sample=True)
    for loader in (alike, other):
        loader.load_state_dict(state)
    assert [batch["key"] for batch in alike] == [batch["key"] for batch in first]
    rest = list(other)
    assert all(torch.is_tensor(batch["latent"]) for batch in rest)
    assert sorted(x["key"] for x in each_sample(before + rest) if not x["repeated"]) == sorted(stored(faceted))


@pytest.mark.parametrize(
    ("view", "shares"), [([None, "hi", "small"], [1 / 3] * 3), ({"hi": 3, None: 1}, [0.75, 0.25]), (["hi"], [1])]
)
def test_each_step_is_drawn_in_one_of_several_views(faceted, view, shares):
    raw, names = stored(faceted), [f"{name}_latent" if name else "latent" for name in view]
    options = {"view": view, "columns": ["latent", "txt"], "flip": True, "world_size": 2}
    ranks, drawn = [Loader(faceted, 2, rank=rank, **options) for rank in range(2)], Counter()
    for step in (step for _ in range(10) for step in zip(*ranks, strict=True)):
        (place,) = {int(sample["view"]) for sample in each_sample(step)}
        drawn[place] += 1
        for sample in each_sample(step):
            expected = values(raw[sample["key"]], names[place] + "_flip" * bool(sample["flipped"]))
            np.testing.assert_allclose(sample["latent"], expected, atol=1e-6)
    assert [drawn[at] for at in range(len(view))] == pytest.approx([drawn.total() * x for x in shares], abs=2)

    next(iter(ranks[1]))
    resumed = Loader(faceted, 2, rank=1, workers=1, **options)
    resumed.load_state_dict(ranks[1].state_dict())
    assert plain(resumed) == plain(ranks[1])


def test_several_sizes_are_views_and_each_comes_with_its_own_mask_and_control(tmp_path, cli, vae_path):
    for n, size in enumerate([(64, 64), (96, 48)] * 2):
        mask = kit.saved(kit.picture(n, size).convert("L"), "PNG")
        files = {f"{n}.jpg": kit.jpeg(n, size), f"{n}.source.jpg": kit.jpeg(9 + n, size), f"{n}.mask.png": mask}
        kit.write_files(tmp_path / "in", files)
    fields = ["views.control.file=source.jpg", "views.mask.file=mask.png", "views.mask.store=weights"]
    flags = [word for field in (*fields, "image.buckets.step=8") for word in ("--set", field)]
    cli("encode", tmp_path / "in", "--vae", vae_path, "--size", "32,16,48", *flags, "--out", out := tmp_path / "out")
    raw, loader, widths = stored(out), Loader(out, 2, view=[None, "mid", "hi"]), set()
    assert sorted(loader.columns) == ["control_latent", "json", "latent", "mask_weights"]
    for sample in each_sample(batch for _ in range(4) for batch in loader):
        prefix = ["", "mid_", "hi_"][sample["view"]]
        for name in ("latent", "control_latent", "mask_weights"):
            np.testing.assert_array_equal(sample[name], raw[sample["key"]][prefix + name])
            assert sample[name].shape[1:] == sample["latent"].shape[1:]
        widths.add((prefix, sample["latent"].shape[1:]))
    assert widths >= {("", (2, 2)), ("mid_", (4, 4)), ("hi_", (6, 6))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"view": "high"}, "no latents of that view; it has those of: image, hi, small, control"),
        ({"view": "mask"}, "no latents of that view"),
        ({"view": [None, "high"]}, "no latents of that view"),
        ({"view": [None, "hi"]}, "control_latent lies on the main image.*wdsprep add .* views.hi_control.size=40x40"),
        ({"view": [None, "image"]}, "names image twice"),
        ({"view": {"hi": 0}}, "above 0, not 0; to leave a view out"),
        *[({"view": view}, "view is a name, a list") for view in ([], 512, [512, 1024], {"hi"})],
        ({"view": "hi", "columns": ["txt"]}, "add latent to columns"),
        ({"caption_weights": [1, 1]}, "it has 2, and .* stores 3"),
        ({"caption_weights": [1, 1, 1], "columns": ["latent"]}, "needs a caption or a text encoding"),
        ({"caption_weights": [1, 1, 1], "columns": ["t_hidden_1"]}, "leave t_hidden_1 out"),
        *[
            ({"caption_weights": weights}, "a number for each caption")
            for weights in ([], 0.5, "111", [0, 0, 0], [1, -1, 1], [1, float("nan"), 1], {1: 1, 2: 1, 3: 1})
        ],
    ],
)
def test_wrong_arguments_are_named(faceted, options, message):
    with pytest.raises(UsageError, match=message):
        Loader(faceted, 2, **options)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x: x["recipe"]["views"]["ref"].update(flip=False), {"flip": True}, r"views\.ref\.flip=false"),
        (lambda x: x["columns"].pop("hi_latent_flip"), {"flip": True}, "the mirror image of hi_latent"),
        (lambda x: x["columns"].pop("txt"), {"caption_weights": [1, 1, 1]}, "has no column txt"),
        (lambda x: x["columns"].pop("t_hidden_2"), {"caption_weights": [1, 1, 1]}, "has no column t_hidden_2"),
        (lambda x: x.pop("empty_caption"), {"caption_dropout": 0.1}, "the empty caption's t_tokens"),
        (
            lambda x: x["columns"].update(repeated=x["columns"]["u_pooled"] | {"member": "repeated.npy"}),
            {"every_sample": True},
            "adds repeated to each batch",
        ),
    ],
)
def test_nothing_is_done_to_only_a_part_of_a_sample(faceted, tmp_path, change, options, message):
    manifest = kit.manifest(faceted)
    change(manifest)
    kit.write(tmp_path / "manifest.json", json.dumps(manifest))
    with pytest.raises(UsageError, match=message):
        Loader(tmp_path, 2, **options)


def test_a_mixed_view_must_be_normalised_alike(faceted, tmp_path):
    manifest = kit.manifest(faceted)
    manifest["columns"]["hi_latent"]["normalization"]["scale"][0] = 7
    kit.write(tmp_path / "manifest.json", json.dumps(manifest))
    Loader([faceted, tmp_path], 2, columns=["latent"])
    with pytest.raises(UsageError, match="hi_latent differs in its normalization"):
        Loader([faceted, tmp_path], 2, columns=["latent"], view="hi")


def encode_with(model, tmp_path, encode, fields):
    files = {f"{n}.jpg": kit.jpeg(n) for n in range(4)} | {f"{n}.source.jpg": kit.jpeg(9 + n) for n in range(4)}
    files |= {f"{n}.txt": f"a fox\nmake it {'very ' * n}red" for n in range(4)}
    fields |= {"vae": "none", "model": model, "source.captions": 2, "image.size": 56, "image.flip": True}
    fields |= {"views.control": {"file": "source.jpg", "store": "pixels"}}
    return encode(kit.write_files(tmp_path / "in", files), fields, recipe=None)


def test_a_pipelines_captions_are_each_padded_by_their_own_mask(tmp_path, encode):
    out = encode_with(pipelines.saved(tmp_path / "model", "PixArt-Sigma"), tmp_path, encode, {})
    raw, empty = stored(out), np.load(out / "empty-caption.npz")
    loader = Loader(out, 4, caption_weights=[1, 1], caption_dropout=0.3, pad="longest")
    for sample in each_sample(batch for _ in range(4) for batch in loader):
        own = raw[sample["key"]]["prompt_hidden" + SUFFIXES[sample["caption_index"]]]
        expected = empty["prompt_hidden"] if sample["dropped"] else own
        np.testing.assert_array_equal(sample["prompt_hidden"][sample["prompt_mask"].bool()], expected)
    for sample, suffix in itertools.product(each_sample(Loader(out, 4, pad="longest")), SUFFIXES[:2]):
        hidden = sample[f"prompt_hidden{suffix}"][sample[f"prompt_mask{suffix}"].bool()]
        np.testing.assert_array_equal(hidden, raw[sample["key"]][f"prompt_hidden{suffix}"])


def test_a_prompt_that_saw_a_picture_is_flipped_and_never_dropped(tmp_path, encode):
    out = encode_with(pipelines.saved(tmp_path / "model", "Qwen-Image-Edit"), tmp_path, encode, {})
    raw, loader, seen = stored(out), Loader(out, 4, flip=True, caption_weights=[1, 1]), set()
    for sample in each_sample(batch for _ in range(5) for batch in loader):
        name = "prompt_hidden" + "_flip" * bool(sample["flipped"]) + SUFFIXES[sample["caption_index"]]
        np.testing.assert_array_equal(sample["prompt_hidden"][sample["prompt_mask"].bool()], raw[sample["key"]][name])
        seen.add(name)
    assert len(seen) == 4
    with pytest.raises(UsageError, match="also saw the view control, so no one encoding stands for the empty caption"):
        Loader(out, 4, caption_dropout=0.1)
