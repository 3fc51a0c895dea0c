"""A training run is stopped, the real `add` and `drop` change its dataset, and it goes on."""

import itertools
import json
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import kit
import pytest
import torch
from in_place import QUICK, add
from kinds import with_repeats

import wdsprep

pytestmark = pytest.mark.slow

HI = {"views.hi.size": 40, "views.hi.buckets": ["40x40", "48x32"]}


def encoded(tmp_path, vae_path, sizes, count):
    """Four tars in place, so that a picture can be taken away. The main view has one size."""
    for tar in range(4):
        numbers = range(tar * count // 4, (tar + 1) * count // 4)
        files = {f"{n}.jpg": kit.jpeg(n, sizes[n % len(sizes)]) for n in numbers}
        kit.write_tar(tmp_path / f"in/{tar}.tar", files | {f"{n}.txt": f"photo {n}" for n in numbers})
    wdsprep.prepare(tmp_path / "in", tmp_path / "out", set={"vae.model": vae_path, "image.size": 16}, **QUICK)
    return tmp_path / "out"


def unfilled(batches):
    return [key for batch in batches for key, again in zip(batch["key"], batch["repeated"], strict=True) if not again]


def test_a_state_outlives_a_view_with_its_own_sizes_a_picture_that_is_gone_and_dropping_the_view(tmp_path, vae_path):
    out = encoded(tmp_path, vae_path, [(64, 64), (96, 64)], 24)
    keys = {sample["txt"]: sample["key"] for sample in kit.samples(out)}

    def go_on(state, steps=None):
        loader = wdsprep.Loader(out, 2, every_sample=True)
        if state:
            loader.load_state_dict(state)
        return list(itertools.islice(loader, steps)), loader.state_dict()

    first, state = go_on(None, 3)
    gone = next(n for n in range(6) if keys[f"photo {n}"] not in unfilled(first))
    kept = {f"{n}.jpg": kit.jpeg(n, (96 if n % 2 else 64, 64)) for n in range(6) if n != gone}
    kit.write_tar(tmp_path / "in/0.tar", kept)
    add(out, HI, accept_damaged=True)
    second, state = go_on(state, 4)
    assert all(torch.is_tensor(batch["hi_latent"]) for batch in second)
    assert [sample["txt"] for sample in wdsprep.Dataset(out) if sample["hi_latent"] is None] == [f"photo {gone}"]
    wdsprep.drop(out, column=["hi"], quiet=True)
    third, _ = go_on(state)
    assert sorted(unfilled(first + second + third)) == sorted(set(keys.values()) - {keys[f"photo {gone}"]})


def test_add_takes_several_sizes_and_the_command_for_a_lacking_mask_works(tmp_path, vae_path, cli):
    for n in range(2):
        mask = kit.saved(kit.picture(n, (64, 64)).convert("L"), "PNG")
        kit.write_files(tmp_path / "in", {f"{n}.jpg": kit.jpeg(n, (64, 64)), f"{n}-masklabel.png": mask})
    fields = {"vae.model": vae_path, "image.size": 16, "views.mask": {"file": "-masklabel.png", "store": "weights"}}
    wdsprep.prepare(tmp_path / "in", out := tmp_path / "out", set=fields, **QUICK)
    cli("add", out, "--size", "16,32", "--set", "views.top.size=48")
    with pytest.raises(wdsprep.UsageError, match="mask_weights lies on the main image") as refusal:
        wdsprep.Loader(out, 2, view=[None, "hi", "top"])
    cli(*shlex.split(str(refusal.value).partition("with: wdsprep ")[2]))
    loader = wdsprep.Loader(out, 2, view=[None, "hi", "top"])
    sides = {(batch["latent"].shape[-1], batch["mask_weights"].shape[-1]) for _ in range(5) for batch in loader}
    assert sides == {(2, 2), (4, 4), (6, 6)}


def train(out, folder, ranks, steps, options):
    program = Path(__file__).parent / "programs/through_a_change.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", *kit.ranks(ranks)]
    subprocess.run([*launcher, program, out, folder, str(steps), json.dumps(options)], check=True, timeout=400)
    notes = [json.loads((folder / f"{ranks}-{rank}.json").read_text()) for rank in range(ranks)]
    assert len({len(own["batches"]) for own in notes}) == 1
    batches = [batch for own in notes for batch in own["batches"]]
    assert all(len(batch["keys"]) == options["batch_size"] for batch in batches)
    return [{"key": x["keys"], "repeated": x["fillers"], "tensors": x["tensors"]} for x in batches], notes[0][
        "leftovers"
    ]


@pytest.mark.parametrize(
    ("options", "fields"),
    [({}, {"views.hi.size": 32}), ({"every_sample": True}, HI)],
    ids=["defaults", "every sample, in new buckets"],
)
def test_two_ranks_stop_a_column_is_added_three_samples_are_dropped_and_three_ranks_go_on(
    tmp_path, vae_path, cli, options, fields
):
    out, options = encoded(tmp_path, vae_path, [(64, 64), (96, 64)], 44), options | {"batch_size": 2}
    keys = [sample["key"] for sample in kit.samples(out)]
    before, _ = train(out, tmp_path, 2, 3, options)
    seen = unfilled(before)
    dropped = [seen[0], *[key for key in keys if key not in seen][::20]]
    assert (len(set(seen)), len(dropped)) == (12, 3)

    add(out, fields)
    cli("drop", out, "--list", kit.write(tmp_path / "takedown.txt", "\n".join(dropped)))
    after, leftovers = train(out, tmp_path, 3, 99, options)
    assert all("hi_latent" in batch["tensors"] and not set(batch["key"]) & set(dropped) for batch in after)
    assert sorted(unfilled(after)) == sorted(set(keys) - set(seen) - set(dropped))
    assert leftovers == 0  # the 30 that are left fill five steps


def test_a_state_with_where_and_repeats_outlives_two_drops_of_which_one_takes_a_whole_shard(tmp_path, vae_path):
    with with_repeats({"1": 3, "7": 2, "20": 2}):
        out = encoded(tmp_path, vae_path, [(64, 64), (96, 64)], 24)
    add(out, HI)
    samples, options = kit.samples(out), {"every_sample": True, "window": 2, "where": "txt not contains 3"}
    owed = Counter({x["key"]: x["json"].get("repeats", 1) for x in samples if "3" not in x["txt"]})
    loader = wdsprep.Loader(out, 2, **options)
    owed -= Counter(unfilled(itertools.islice(loader, 4)))
    state = loader.state_dict()
    for numbers in ([1, 3, 14], [2, *range(6, 12)]):
        keys = [sample["key"] for sample in samples if int(sample["txt"].split()[1]) in numbers]
        wdsprep.drop(out, list=[kit.write(tmp_path / "takedown.txt", "\n".join(keys))], quiet=True)
        owed = Counter({key: count for key, count in owed.items() if key not in keys})
    assert len(kit.manifest(out)["shards"]) == 3
    ranks = [wdsprep.Loader(out, 2, rank=rank, world_size=2, **options) for rank in range(2)]
    for loader in ranks:
        loader.load_state_dict(state)
    assert Counter(unfilled(itertools.chain(*ranks))) == owed
