"""Only a source that was itself tried, and failed, is ever given up."""

import json
import os

import kit
import pytest

NO_VAE = {"vae": "none"}


@pytest.fixture
def flaky(tmp_path):
    """Three pipes. The second fails while the file `down` exists."""
    source = kit.write_tars(tmp_path / "in", 3, 2)
    commands = [f"pipe:cat {source}/{number:03d}.tar" for number in range(3)]
    commands[1] = f"pipe:[ -e {tmp_path}/down ] && exit 255; cat {source}/001.tar"
    return commands


def as_the_first_release_wrote(record):
    return {name: x for name, x in record.items() if name not in ("content", "deserves_another_try")}


def test_a_source_that_the_call_does_not_name_is_not_given_up(tmp_path, encode, cli):
    tars = sorted(kit.write_tars(tmp_path / "in", 5, 2).iterdir())
    out = encode(tars[:4], NO_VAE, part=(0, 2))
    for _ in range(2):
        output = cli("encode", tars[4], "--out", out, "--vae", "none", "--size", 32, "--accept-damaged", status=1).out
        assert "Name every planned source" in output
        assert "--accept-damaged" not in output
    assert kit.captions(encode(tars, NO_VAE, out)) == kit.numbered(range(10))


def test_a_failed_write_is_not_the_sources_first_failure(tmp_path, encode, flaky, monkeypatch):
    def refuse(old, new, replace=os.replace):
        if str(new).endswith("shard-000001.tar"):
            raise OSError("the disk refuses")
        replace(old, new)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refuse)
        out = encode(flaky, NO_VAE, complete=False, accept_damaged=True)
    (tmp_path / "down").touch()
    encode(flaky, NO_VAE, out, complete=False, accept_damaged=True)
    (tmp_path / "down").unlink()
    assert kit.captions(encode(flaky, NO_VAE, out, accept_damaged=True)) == kit.numbered(range(6))


def test_a_failure_record_of_the_first_release_is_shown_but_not_held_against_the_source(tmp_path, encode, flaky, cli):
    (tmp_path / "down").touch()
    out = encode(flaky, NO_VAE, complete=False)
    assert [x["blame"] for x in json.loads(cli("inspect", out, "--json").out)["failures"]] == ["source"]
    kit.edit_json(out / ".wdsprep/failures/000001.json", lambda x: {key: x[key] for key in ("unit", "source", "error")})
    assert "status 255" in cli("inspect", out).out
    encode(flaky, NO_VAE, out, complete=False, accept_damaged=True)
    assert kit.captions(encode(flaky, NO_VAE, out, accept_damaged=True)) == kit.numbered([0, 1, 4, 5])


@pytest.fixture
def given_up(tmp_path, encode, flaky, monkeypatch):
    """A complete dataset without its second source, whose plan has the digest of an earlier release's."""
    monkeypatch.setattr("wdsprep.plan.plan.Plan.digest", "format 1")
    (tmp_path / "down").touch()
    out = encode(flaky, NO_VAE, complete=False)
    return encode(flaky, NO_VAE, out, accept_damaged=True)


@pytest.mark.parametrize(
    "damage", ["it is in the plan, but not among this call's sources", "its command exited with status 255"]
)
def test_a_source_that_the_first_release_gave_up_too_soon_comes_back(tmp_path, encode, flaky, given_up, damage):
    kit.edit_json(
        given_up / ".wdsprep/receipts/000001.json", lambda x: as_the_first_release_wrote(x) | {"damage": damage}
    )
    (tmp_path / "down").unlink()
    assert kit.captions(encode(flaky[0], NO_VAE, given_up)) == kit.numbered([0, 1, 4, 5])
    assert kit.captions(encode(flaky, NO_VAE, given_up)) == kit.numbered(range(6))
    assert kit.manifest(given_up)["damaged"] == []


def test_one_that_is_still_out_of_reach_stays_given_up_and_is_tried_only_once(encode, flaky, given_up):
    manifest = kit.manifest(given_up)
    kit.edit_json(given_up / ".wdsprep/receipts/000001.json", as_the_first_release_wrote)
    assert kit.manifest(encode(flaky, NO_VAE, given_up)) == manifest
    times = kit.receipt_times(given_up)
    assert kit.receipt_times(encode(flaky, NO_VAE, given_up)) == times
