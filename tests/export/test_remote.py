"""Commands that read a remote dataset leave no copy of it behind."""

import os
import tempfile
from pathlib import Path

import kit
import pytest
import torch


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Holds both the home cache and the temporary files."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def out(tmp_path, encode):
    return encode(kit.write_tars(tmp_path / "in", 4, 2))


def serve(site, out):
    for path in out.rglob("*"):
        if path.is_file():
            site.add(str(path.relative_to(out)), path.read_bytes())


def test_no_command_leaves_shards_from_s3_behind(out, bucket, scratch, cli, tmp_path):
    bucket.client.put(str(out), f"{bucket.url}/t", recursive=True)
    bucket.client.pipe(f"{bucket.url}/t/index/shard-000003.parquet", b"wrong")
    commands = [
        (["export", "--format", "pt", "--out", tmp_path / "x"], 0),
        (["verify", "--repair"], 0),
        (["verify", "--deep", "--device", "cpu"], 0),
        (["preview", "--out", tmp_path / "sheet.png", "--device", "cpu"], 0),
        (["inspect"], 0),
    ]
    for (command, *flags), status in commands:
        cli(command, f"{bucket.url}/t", *flags, status=status)
        assert b"caption 7" not in kit.everything_in(scratch), command
    exported = torch.load(tmp_path / "x/shard_00000.pt")
    assert exported["captions"] == kit.captions(out)
    assert torch.equal(exported["latents"], torch.from_numpy(kit.stack(out)))


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it counts open files in /proc")
def test_an_export_holds_two_shards_and_a_kill_would_leave_none(out, site, scratch, cli, tmp_path):
    held, named = [], []

    def open_in_scratch():
        return sum(os.path.realpath(link).startswith(str(scratch)) for link in Path("/proc/self/fd").iterdir())

    def look(request, data):
        held.append(open_in_scratch() - for_captured_output)
        named.extend(scratch.iterdir())
        request.serve(data)

    for_captured_output = open_in_scratch()
    serve(site, out)
    site.faults.update({name: [look] for name in kit.digests(out)})
    cli("export", site.url, "--format", "pt", "--out", tmp_path / "x")
    assert (held, named) == ([1, 2, 2, 2], [])


def test_a_full_temporary_folder_is_named(out, site, cli, tmp_path, monkeypatch):
    serve(site, out)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b"))
    error = cli("export", site.url, "--format", "pt", "--out", tmp_path / "x", status=1).err
    assert "has no room for the" in error
    assert "set TMPDIR" in error
