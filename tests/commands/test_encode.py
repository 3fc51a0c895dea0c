import os
import pty
import re
import subprocess
import sys
import zipfile

import kit
import pytest

from wdsprep.jobs import progress


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sise", "3"], "--sise"),
        (["--set", "vae.latnt=mean"], "vae.latnt"),
        (["--workers", "many"], "--workers"),
        (["--batch-size", "0"], "--batch-size"),
        (["--precision", "fp8"], "fp32"),
        (["--precision", "fp16"], "slower"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--form", "fast"], "auto, library, triton, fused, winograd, 2d, compiled, lean"),
        (["--missing", "ignore"], "keep or drop"),
        (["--part", "2/2"], "--part"),
        (["--part", "0/2", "--limit", "5"], "--limit"),
        (["--recipe", "nope"], "no recipe nope"),
    ],
)
def test_a_wrong_call_gets_one_line_and_status_2(tmp_path, cli, small, flags, message):
    source = kit.write_tars(tmp_path / "in", 1, 1)
    (line,) = cli("encode", source, "--out", tmp_path / "out", *small, *flags, status=2).err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_a_lone_cut_tar_is_status_1(tmp_path, cli, small):
    source = kit.write(tmp_path / "a.tar", kit.tar_bytes(kit.pairs(range(3)))[:3000])
    assert "cut off" in cli("encode", source, "--out", tmp_path / "out", *small, status=1).out


def test_plain_progress_and_the_summary(tmp_path, cli, small, monkeypatch):
    monkeypatch.setattr(progress, "_PLAIN_LINE_SECONDS", 0)
    source = kit.write_tars(tmp_path / "in", 2, 4)
    kit.write_tar(source / "bad.tar", {"a.jpg": b""})
    run = cli("encode", source, "--out", tmp_path / "out", *small)
    assert re.search(r"\d+ samples, [\d.,]+ samples/s, \d/3 units, \d skipped, .* left", run.err)
    assert "\x1b" not in run.err
    assert re.search("The (device|workers|writer) set the pace", run.out)
    assert "Complete: 8 samples in 2 shards" in run.out
    assert "1 unreadable_image" in run.out
    assert f"{tmp_path}/out/shard-{{000000..000001}}.tar" in run.out


@pytest.mark.slow
def test_a_terminal_gets_a_live_display(tmp_path):
    ours, theirs = pty.openpty()
    source = kit.write_tars(tmp_path / "in", 1, 2)
    command = [sys.executable, "-m", "wdsprep", "encode", source, "--out", tmp_path / "out", "--vae", "none"]
    subprocess.run(command, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"})
    shown = os.read(ours, 2**16)
    assert b"\x1b[" in shown
    assert b"samples/s" in shown


def test_torchrun_accepts_every_flag(cli):
    from torch.distributed.run import get_args_parser

    flags = set(re.findall(r"--[a-z][\w-]+", cli("encode", "--help").out)) - {"--help"}
    assert "--part" in flags
    for flag in flags:
        assert get_args_parser().parse_args(["-m", "wdsprep.encode", flag, "1"]).training_script_args == [
            flag,
            "1",
        ]


@pytest.mark.slow
def test_the_wheel_holds_the_whole_package(tmp_path):
    import shutil

    tree = tmp_path / "tree"
    shutil.copytree(kit.ROOT / "wdsprep", tree / "wdsprep", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(kit.ROOT / name, tree)
    expected = {str(path.relative_to(tree)) for path in (tree / "wdsprep").rglob("*") if path.is_file()}
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", tmp_path, tree], check=True, capture_output=True)
    assert expected <= set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
