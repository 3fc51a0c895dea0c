"""A KEY names one sample for good, through shuffles, merges and remixes that an earlier release began."""

import shutil

import kit
import pytest

import wdsprep


def by_key(*outs):
    return {sample["key"]: sample["txt"] for out in outs for sample in kit.samples(out)}


def test_a_key_from_before_a_remix_still_names_its_sample(web_set, tmp_path, remix):
    shuffled = remix(web_set, shuffle=0, shard_samples=7)
    assert by_key(shuffled) == by_key(web_set)
    keys = {caption: key for key, caption in by_key(web_set).items()}
    first = remix(shuffled, drop=kit.write(tmp_path / "first.txt", keys["caption 17"]))
    second = remix(first, drop=kit.write(tmp_path / "second.txt", f"{keys['caption 17']}\n{keys['caption 20']}"))
    assert set(range(40)) - set(kit.caption_numbers(second)) == {17, 20}
    assert remix.result.unmatched == {}


def test_merges_that_meet_one_key_again_and_again_give_distinct_keys(web_set, tmp_path, remix, cli):
    copy = shutil.copytree(web_set, tmp_path / "copy")
    twice = remix([web_set, copy])
    thrice = remix([twice, copy], shuffle=0)
    assert len(by_key(thrice)) == 120
    assert by_key(web_set).items() < by_key(twice).items() < by_key(thrice).items()
    original = by_key(web_set)
    for sample in kit.samples(thrice):
        assert original[sample["json"].get("first_key", sample["key"])] == sample["txt"]
    cli("verify", thrice, "--deep")


def test_a_key_that_two_old_datasets_share_names_both_samples_after_their_merge(release, tmp_path, remix, cli):
    sets = [release / "views", release / "remixed/train"]
    key = min(key for key, caption in by_key(sets[1]).items() if by_key(sets[0]).get(key, caption) != caption)
    named = {by_key(dataset)[key] for dataset in sets}
    merged = remix(sets)
    assert len(named) == 2 and len(by_key(merged)) == 13
    assert by_key(sets[0]).items() < by_key(merged).items()
    call = "remix", merged, "--out", tmp_path / "out", "--drop", kit.write(tmp_path / "list.txt", key)
    assert f"different pictures are called {key}" in cli(*call, status=2).err
    cli(*call, "--trust-names")
    assert set(kit.captions(merged)) - set(kit.captions(tmp_path / "out")) >= named
    table = kit.write(tmp_path / "table.csv", f"key,note\n{key},a\n")
    assert set(kit.captions(remix(merged, join=table, join_on="key"))) == named


def test_a_new_key_goes_to_no_other_picture_in_another_merge(release, remix):
    train, val = (by_key(remix([release / "views", release / "remixed" / side])) for side in ("train", "val"))
    assert train.keys() & val.keys() == by_key(release / "views").keys()


def test_an_unfinished_remix_of_the_last_release_goes_on_to_the_same_shards(release, remix, cli):
    options = {"shuffle": 1, "shard_samples": 2, "split": {"val": 2}, "dedup": "exact"}
    out = remix(release / "views", release / "half-remixed", **options)
    anew = remix(release / "views", **options)
    for side in ("train", "val"):
        assert kit.digests(out / side) == kit.digests(release / "remixed" / side) != {}
        assert len(list(wdsprep.Dataset(out / side))) == len(kit.samples(out / side))
        cli("verify", out / side, "--deep", "--source", release / "views")
    assert by_key(anew / "train", anew / "val").items() == by_key(release / "views").items()  # all their masks differ


def test_an_old_dataset_without_hashes_is_told_how_to_get_them(release, cli, tmp_path):
    call = "remix", release / "finished", "--out", tmp_path / "out"
    assert "--set measure=true" in cli(*call, "--dedup", "exact", status=2).err
    assert "the sides follow from its samples' names" in cli(*call, "--split", "val=3").err


@pytest.mark.parametrize("name", ["views", "finished"])
def test_an_old_dataset_that_is_made_anonymous_can_still_be_split(release, remix, name):
    hidden = remix(release / name, anonymous=True, columns="latent")
    pictures = [sample["json"]["picture"] for sample in kit.samples(hidden)]
    assert len(set(pictures)) == {"views": 7, "finished": 10}[name]
    assert kit.manifest(remix(hidden, split={"val": 2}) / "val")["samples"] == 2
