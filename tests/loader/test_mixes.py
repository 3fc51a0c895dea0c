"""Several datasets in one Loader."""

import json
import shutil
from collections import Counter

import kit
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wdsprep
from wdsprep.loader.order.mix import Mix

pytestmark = pytest.mark.filterwarnings("ignore:.*no class names")

NO_VAE = {"vae": "none", "image.keep": "png"}


@given(st.lists(st.integers(0, 150), min_size=1, max_size=5), st.none() | st.just((1, 2)))
def test_each_dataset_gives_its_quota_evenly_over_the_epoch(quotas, seed):
    mix, given, total = Mix(quotas, seed), [0] * len(quotas), sum(quotas)
    for number in range(total):
        dataset = mix.dataset_of(number)
        assert mix.given_before(number, dataset) == given[dataset]
        if seed is None or number % 64 == 0:
            assert abs(given[dataset] - number * quotas[dataset] / total) < len(quotas)
        given[dataset] += 1
    assert given == quotas == [mix.given_before(total, dataset) for dataset in range(len(quotas))]


def test_a_list_gives_each_sample_once_with_its_own_tensors(trio):
    stored = {(at, sample["key"]): sample for at, path in enumerate(trio) for sample in wdsprep.Dataset(path)}
    for batch in wdsprep.Loader(trio, 3, every_sample=True, workers=2):
        for at in torch.nonzero(~batch["repeated"])[:, 0]:
            sample = stored.pop((int(batch["dataset"][at]), batch["key"][at]))
            assert torch.equal(batch["png"][at], sample["png"])
            assert batch["txt"][at] == sample["txt"]
    assert not stored


def test_an_epoch_by_weight_reads_every_dataset_and_has_the_shares(trio):
    a, b, _ = trio
    batches = list(wdsprep.Loader({a: 1, str(b): 3}, 1, columns=["txt"]))
    by_dataset = [[batch["txt"][0] for batch in batches if batch["dataset"] == at] for at in range(2)]
    assert sorted(by_dataset[0]) == sorted(kit.captions(a))
    assert len(by_dataset[1]) == 3 * 23
    laps = [tuple(by_dataset[1][start : start + 10]) for start in range(0, 60, 10)]
    assert len(set(laps)) == 6
    assert all(sorted(lap) == sorted(kit.captions(b)) for lap in laps)


def test_every_rank_gets_the_shares_and_not_in_lockstep(trio):
    loaders = [
        wdsprep.Loader({trio[0]: 0.02, trio[1]: 0.06, trio[2]: 1}, 1, columns=[], rank=rank, world_size=2)
        for rank in (0, 1)
    ]
    first, second = ([int(batch["dataset"]) for batch in loader] for loader in loaders)
    assert first != second
    for datasets in (first, second):
        assert [count for _, count in sorted(Counter(datasets).items())] == pytest.approx([11.5, 34.5, 575], abs=3)


def test_a_state_needs_the_same_datasets_and_shares(trio):
    a, b, _ = trio
    state = wdsprep.Loader({a: 3, b: 1}, 2).state_dict()
    wdsprep.Loader({a: 0.3, b: 0.1}, 2).load_state_dict(state)
    for other, name in [({a: 2, b: 1}, "weights"), ([a, b], "weights"), ({b: 1, a: 3}, "dataset"), (a, "dataset")]:
        with pytest.raises(wdsprep.UsageError, match=f"another {name}"):
            wdsprep.Loader(other, 2).load_state_dict(state)


def test_bad_mixes_are_refused(trio):
    a, b, c = trio
    for path, message in [
        ([], "empty"),
        ({a, b}, "a list of paths"),
        ([(a, 3)], "a list of paths"),
        ({a: 1, b: 0}, "above 0"),
        ({a: 1, b: "2"}, "above 0"),
        ({a: 1, b: float("nan")}, "above 0"),
        ({a: 1e-30, b: 1}, "never end"),
        ([a, f"{a}/"], "in the mix twice"),
        ({a: 1, c: 1}, f"{c} has too few samples.*leave every_sample=False out"),
    ]:
        with pytest.raises(wdsprep.UsageError, match=message):
            wdsprep.Loader(path, 5, every_sample=False)


def test_latents_of_one_vae_mix_whatever_their_size_precision_and_folder(tmp_path, encode, vae_path):
    source, moved = kit.write_tars(tmp_path / "in", 1, 2), shutil.copytree(vae_path, tmp_path / "moved")
    paths = [encode(source), encode(source, {"vae.model": moved, "image.size": 16, "vae.store": "uint8"})]
    batches = list(wdsprep.Loader(paths, 2, shuffle=False))
    assert len(batches) == 2
    for batch in batches:
        stored = torch.stack([sample["latent"] for sample in wdsprep.Dataset(paths[batch["dataset"][0]])])
        torch.testing.assert_close(batch["latent"], stored.float(), rtol=0, atol=0)

    other = kit.small_vae()
    other.encoder.conv_in.bias.data += 1
    other.save_pretrained(tmp_path / "other")
    for fields, aspect in [
        ({"vae.model": tmp_path / "other"}, "model's revision"),
        ({"vae.normalize": False}, "normalization"),
    ]:
        unlike = encode(source, fields)
        with pytest.raises(wdsprep.UsageError, match=f"column latent differs in its {aspect}"):
            wdsprep.Loader([paths[0], unlike], 2)
        assert len(list(wdsprep.Loader([paths[0], unlike], 2, columns=["txt"]))) == 2


@pytest.mark.parametrize(
    ("section", "entry", "field", "message"),
    [
        ("columns", "t_hidden", "layer", "t_hidden differs in its layer"),
        ("columns", "t_tokens", "pad_id", "t_tokens differs in its pad_id"),
        ("models", "t", "revision", "t_tokens differs in its model's revision"),
        ("recipe", "vae", "options", "latent differs in its options"),
    ],
)
def test_columns_must_mean_the_same(rich, tmp_path, section, entry, field, message):
    manifest = kit.manifest(rich)
    manifest[section][entry][field] = 7
    kit.write(tmp_path / "manifest.json", json.dumps(manifest))
    with pytest.raises(wdsprep.UsageError, match=message):
        wdsprep.Loader([rich, tmp_path], 2)


def test_a_column_that_one_dataset_lacks_must_be_left_out(trio, plain):
    with pytest.raises(wdsprep.UsageError, match=r"has cls, .* give columns=\['png', 'txt', 'json'\]"):
        wdsprep.Loader([plain, trio[0]], 2)
    with pytest.raises(wdsprep.UsageError, match=f"{plain} has no column cls"):
        wdsprep.Loader([trio[0], plain], 2, columns=["cls"])
    with pytest.raises(wdsprep.UsageError, match=f"image.flip=true; {plain} was not"):
        wdsprep.Loader([trio[0], plain], 2, columns=["png"], flip=True)


def test_labels_of_different_classes_are_never_confused(tmp_path, encode, trio):
    def with_classes(*names):
        files = {f"{name}/0.jpg": kit.jpeg(0) for name in names}
        return encode(kit.write_files(tmp_path / "-".join(names), files), NO_VAE)

    pets, more_pets, birds = with_classes("cat", "dog"), with_classes("dog", "cat"), with_classes("hen", "owl")
    for other in (birds, trio[0]):
        with pytest.raises(wdsprep.UsageError, match="their classes differ.*leave cls out of columns"):
            wdsprep.Loader([pets, other], 1, columns=["cls"])
    assert len(wdsprep.Loader([pets, birds], 1, columns=["png"])) == 4
    assert {int(batch["cls"]) for batch in wdsprep.Loader([pets, more_pets], 1, label_dropout=1)} == {2}
    with pytest.warns(UserWarning, match="no class names, so a label is taken to mean the same"):
        wdsprep.Loader(trio, 1)
