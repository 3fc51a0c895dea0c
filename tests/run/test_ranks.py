"""Real processes under a real torchrun."""

import re
import signal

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


def test_two_nodes_give_the_bytes_of_one_process(tmp_path, source, encode, small):
    launcher = ["--nnodes=2", *kit.ranks(1)]
    arguments = source, "--out", tmp_path / "out", *small, "--workers", 2
    nodes = [kit.start(*arguments, launcher=[*launcher, f"--node_rank={node}"]) for node in range(2)]
    outputs = [kit.finish(node) for node in nodes]
    assert "This run: 63 samples" in outputs[0]
    assert "on 2 x cpu" in outputs[0]
    assert "Complete" not in outputs[1]
    assert kit.digests(tmp_path / "out") == kit.digests(encode(source))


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


def test_an_error_is_printed_once(tmp_path):
    output = kit.finish(kit.start(tmp_path / "none.tar", "--out", tmp_path / "out", launcher=kit.ranks(2)), status=1)
    assert output.count("error: nothing matches") == 1
    assert re.search(r"exitcode\s*: 2", output)
