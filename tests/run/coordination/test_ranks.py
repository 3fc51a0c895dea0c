"""Real processes under a real torchrun."""

import os
import re
import signal
import subprocess
import sys

import kit
import psutil
import pytest


@pytest.fixture
def source(tmp_path):
    return kit.write_tars(tmp_path / "in", 7, 9)


def test_two_ranks_give_the_bytes_of_one_process_and_survive_a_cut_tar(tmp_path, source, encode, small):
    expected = kit.digests(encode(source))
    whole = (source / "003.tar").read_bytes()
    kit.write(source / "003.tar", whole[:5000])
    output = kit.finish(kit.start(source, "--out", tmp_path / "out", *small, launcher=kit.ranks(2)), status=1)
    assert len(re.findall(r"Failed: .*003.tar: the tar is cut off", output)) == 1
    assert "This run: 54 samples" in output  # so no unit was encoded twice
    assert kit.digests(tmp_path / "out") == {k: v for k, v in expected.items() if k != "shard-000003.tar"}


@pytest.mark.slow
def test_two_nodes_give_the_bytes_of_one_process(tmp_path, source, encode, small):
    launcher = ["--nnodes=2", *kit.ranks(1)]
    arguments = source, "--out", tmp_path / "out", *small, "--workers", 2
    nodes = [kit.start(*arguments, launcher=[*launcher, f"--node_rank={node}"]) for node in range(2)]
    outputs = [kit.finish(node) for node in nodes]
    assert "This run: 63 samples" in outputs[0]
    assert "on 2 x cpu" in outputs[0]
    assert "Complete" not in outputs[1]
    assert kit.digests(tmp_path / "out") == kit.digests(encode(source))


@pytest.mark.slow
def test_sigkill_then_resume_at_another_world_size(tmp_path, encode, small):
    source, out = kit.write_tars(tmp_path / "in", 40, 16), tmp_path / "out"
    launcher = kit.start(source, "--out", out, *small, launcher=kit.ranks(2))
    kit.wait_for(lambda: len(kit.receipt_times(out)) >= 2)
    family = psutil.Process(launcher.pid).children(recursive=True)
    kit.finish((launcher.kill(), launcher)[1], status=-signal.SIGKILL)
    kit.wait_for(lambda: all(map(kit.is_gone, family)), 20)
    finished = kit.receipt_times(out)
    assert len(family) >= 3
    assert len(finished) < 40

    assert kit.digests(encode(source, out=out, workers=3)) == kit.digests(encode(source))
    assert finished.items() < kit.receipt_times(out).items()
    assert list((out / ".wdsprep/tmp").iterdir()) == []


@pytest.mark.slow
def test_an_error_is_printed_once(tmp_path):
    output = kit.finish(kit.start(tmp_path / "none.tar", "--out", tmp_path / "out", launcher=kit.ranks(2)), status=1)
    assert output.count("error: nothing matches") == 1
    assert re.search(r"exitcode\s*: 2", output)


SPY = """
import hashlib, os, pathlib, time
from wdsprep.encoders.vae.encoder import VaeEncoder

folder, rank = pathlib.Path({folder!r}), os.environ["RANK"]
load, file_digest = VaeEncoder.load, hashlib.file_digest

def note(what):
    with open(folder / f"rank-{{rank}}", "a") as file:
        print(what, file=file)

def load_with_the_other(self, device, dtype):
    note(dtype)
    deadline = time.monotonic() + 100
    while not all((other := folder / f"rank-{{n}}").exists() and "torch" in other.read_text() for n in "01"):
        assert time.monotonic() < deadline, "the other rank does not load meanwhile"
        time.sleep(0.05)
    return load(self, device, dtype)

VaeEncoder.load = load_with_the_other
hashlib.file_digest = lambda *arguments: note("hash") or file_digest(*arguments)

import wdsprep
fields = {{"vae.model": {vae!r}, "image.size": 32}}
result = wdsprep.prepare({source!r}, folder / "out", set=fields, device="cpu", precision="bf16", form="library")
assert result.complete
"""


@pytest.mark.slow
def test_ranks_load_at_the_same_time_and_only_the_first_hashes_and_runs_fp32(tmp_path, source, vae_path):
    script = kit.write(tmp_path / "spy.py", SPY.format(folder=str(tmp_path), vae=str(vae_path), source=str(source)))
    # As under srun: no LOCAL_RANK, and no store but rank 0's.
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(kit.free_port()), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen([sys.executable, script], env=os.environ | launcher | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    list(map(kit.finish, ranks))
    assert (tmp_path / "rank-0").read_text().split() == ["hash", "hash", "torch.float32", "torch.bfloat16"]
    assert (tmp_path / "rank-1").read_text().split() == ["torch.bfloat16"]
    assert kit.runtime(tmp_path / "out") == ("library", "bf16")
