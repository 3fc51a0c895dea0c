import shutil

import kit
import numpy as np
import pytest

import wdsprep

OPTIONS = {"shuffle": 7, "shard_samples": 8, "split": {"val": 5}, "where": "aesthetic > 0", "dedup": "exact"}
FLAGS = "--shuffle", 7, "--shard-samples", 8, "--split", "val=5", "--where", "aesthetic > 0", "--dedup", "exact"


def outcome(out):
    return [(kit.digests(out / side), kit.manifest(out / side), kit.skips(out / side)) for side in ("train", "val")]


@pytest.fixture
def expected(web_set, remix):
    return outcome(remix(web_set, **OPTIONS))


@pytest.mark.slow
def test_three_ranks_give_the_same_bytes(web_set, expected, tmp_path):
    job = kit.start("remix", web_set, "--out", tmp_path / "out", *FLAGS, launcher=kit.ranks(3), module="wdsprep")
    assert kit.finish(job).count("Read 40 samples: 27 kept") == 1
    assert outcome(tmp_path / "out") == expected


@pytest.mark.slow
def test_ranks_report_a_wrong_call_once(web_set, tmp_path):
    flags = "--out", tmp_path / "out", "--where", "aesthetic > 99"
    output = kit.finish(kit.start("remix", web_set, *flags, launcher=kit.ranks(2), module="wdsprep"), 1)
    assert output.count("every sample would be dropped") == 1


def test_parts_give_the_same_bytes_in_any_order(web_set, expected, tmp_path, cli):
    for part in ("2/3", "0/3"):
        assert "This part is complete" in cli("remix", web_set, "--out", tmp_path / "out", *FLAGS, "--part", part).out
    assert not (tmp_path / "out/train/manifest.json").exists()
    cli("remix", web_set, "--out", tmp_path / "out", *FLAGS, "--part", "1/3")
    assert outcome(tmp_path / "out") == expected


def test_parts_that_run_at_once_give_the_same_bytes(web_set, expected, tmp_path, forked):
    jobs = [forked(wdsprep.remix, web_set, tmp_path / "out", part=(n, 3), quiet=True, **OPTIONS) for n in range(3)]
    assert [kit.status_of(job) for job in jobs] == [0, 0, 0]
    assert outcome(tmp_path / "out") == expected


def test_a_kill_before_any_change_to_the_folder_loses_nothing(web_set, expected, tmp_path, remix, steps):
    for step in steps:
        out = tmp_path / f"killed{step}"
        if not kit.die_at(step, lambda out=out: remix(web_set, out, **OPTIONS)):
            break
        finished = kit.receipt_times(out / "train")
        assert outcome(remix(web_set, out, **OPTIONS)) == expected, step
        assert finished.items() <= kit.receipt_times(out / "train").items()
    assert step > 20


def test_a_bad_shard_is_found_and_made_again(web_set, expected, remix, cli):
    out = remix(web_set, **OPTIONS)
    (out / "train/shard-000001.tar").write_bytes(b"")
    assert "`wdsprep remix` command again" in cli("verify", out / "train", "--repair", status=1).out
    assert outcome(remix(web_set, out, **OPTIONS)) == expected


def test_deep_sees_samples_that_are_not_those_of_the_index(web_set, remix, cli, monkeypatch):
    with monkeypatch.context() as faulty:
        fetch = wdsprep.remixing.copy.fetching.SampleFetcher.fetch
        faulty.setattr("wdsprep.remixing.copy.fetching.SampleFetcher.fetch", lambda self, rows: fetch(self, rows)[::-1])
        out = remix(web_set)
    cli("verify", out)
    assert "is not the sample that it was copied from" in cli("verify", out, "--deep", status=1).out


def test_a_damaged_input_gets_no_fresh_checksum(web_set, tmp_path, cli):
    copy = shutil.copytree(web_set, tmp_path / "copy")
    shard = copy / "shard-000001.tar"
    shard.write_bytes(shard.read_bytes().replace(b"caption 12", b"caption 21"))
    run = cli("remix", copy, "--out", tmp_path / "out", status=1)
    assert "shard-000001.tar" in run.out + run.err
    assert not kit.digests(tmp_path / "out")


def test_an_input_that_changes_between_the_passes_is_noticed(web_set, tmp_path, cli):
    copy = shutil.copytree(web_set, tmp_path / "copy")
    call = "remix", copy, "--out", tmp_path / "out", "--shard-samples", 10
    cli(*call, "--part", "0/4")
    shard = copy / "shard-000001.tar"
    shard.write_bytes(shard.read_bytes().replace(b"caption 12", b"caption 21"))
    assert "shard-000001.tar" in cli(*call, status=1).out
    shutil.copy(web_set / shard.name, shard)
    cli(*call)
    assert kit.caption_numbers(tmp_path / "out") == list(range(40))


def test_another_call_or_an_edited_list_is_refused(web_set, tmp_path, cli):
    listed = kit.write(tmp_path / "list.txt", "p1")
    call = "remix", web_set, "--out", tmp_path / "out", "--drop", listed
    cli(*call)
    before = kit.snapshot(tmp_path / "out")
    assert "shuffle" in cli(*call, "--shuffle", 1, status=2).err
    kit.write(listed, "p1\np2")
    assert "drop" in cli(*call, status=2).err
    assert "output of `wdsprep remix`" in cli("encode", web_set, "--out", tmp_path / "out", status=2).err
    assert kit.snapshot(tmp_path / "out") == before


def test_the_input_is_never_the_output(web_set, sorted_set, cli):
    before = kit.snapshot(web_set)
    for out in (web_set, web_set / "shuffled"):
        assert "its own input" in cli("remix", web_set, "--out", out, status=2).err
    assert "output of `wdsprep encode`" in cli("remix", sorted_set, "--out", web_set, status=2).err
    assert kit.snapshot(web_set) == before


def test_an_object_store_gets_no_request_for_each_sample(sorted_set, bucket, proxy, fetch, remix):
    bucket.client.put(f"{remix(sorted_set, shard_samples=50)}/", f"{bucket.url}/in", recursive=True)
    options, requests = {"shuffle": 1, "shard_samples": 25}, []
    proxy.rule = lambda method, path: requests.append((method, path))
    remix(f"{bucket.url}/in", f"{bucket.url}/out", **options)
    assert kit.digests(fetch() / "out") == kit.digests(remix(sorted_set, **options))
    assert 2 <= sum("/in/shard-" in path for _, path in requests) <= 8
    assert {method for method, path in requests if "/in/" in path} <= {"GET", "HEAD"}


def test_latents_that_are_added_after_cleaning_are_those_of_a_direct_job(tmp_path, encode, remix, vae_path):
    source, fields = kit.write_tars(tmp_path / "in", 3, 5), {"image.crop": "random", "measure": True}
    direct = {x["txt"]: x["latent"] for x in kit.samples(encode(source, fields))}
    listed = kit.write(tmp_path / "list.txt", "00001\n00005\n00006")
    cleaned = remix(encode(source, fields | {"vae": None}), drop=listed, shuffle=1)
    samples = kit.samples(encode(cleaned, {"vae.model": vae_path}, recipe=None))
    assert sorted(x["txt"] for x in samples) == sorted(kit.numbered(set(range(15)) - {1, 5, 6}))
    for sample in samples:
        np.testing.assert_allclose(sample["latent"], direct[sample["txt"]], atol=2e-3)
