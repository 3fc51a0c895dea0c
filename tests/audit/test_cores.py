"""`verify` checks many samples in several processes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import kit
import psutil
import pytest

import wdsprep
from wdsprep.processes import usable_cores

pytestmark = pytest.mark.skipif(usable_cores() < 2, reason="it needs two cores")

# Each process that opens a shard leaves its id, and goes on once the file `go` exists.
WATCHER = """
import os, pathlib, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
here = pathlib.Path(__file__).parent
def watch(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".tar"):
        (here / f"{os.getpid()}.pid").touch()
        while not (here / "go").exists():
            time.sleep(0.01)
sys.addaudithook(watch)
"""


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """5,000 small samples, in several shards of a single unit."""
    root, image = tmp_path_factory.mktemp("many"), kit.jpeg(0, (8, 8))
    source = kit.write_tar(root / "in.tar", {f"{number}.jpg": image for number in range(5000)})
    fields = {"vae": "none", "image.size": 8, "image.keep": "png", "shard_bytes": 4_000_000}
    wdsprep.prepare(source, root / "out", set=fields, device="cpu", threads=1, quiet=True)
    return root / "out"


@pytest.fixture
def start_verify(tmp_path):
    """Starts the command, and returns it with its workers once two of them have opened a shard."""
    started = []

    def start(out):
        kit.write(tmp_path / "sitecustomize.py", WATCHER)
        process = subprocess.Popen(
            [sys.executable, "-m", "wdsprep", "verify", out],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{kit.ROOT}"},
            start_new_session=True,
        )
        started.append(process)
        kit.wait_for(lambda: len(list(tmp_path.glob("*.pid"))) >= 2, 20)
        return process, [psutil.Process(int(path.stem)) for path in tmp_path.glob("*.pid")]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_two_processes_check_at_once_and_find_faults_within_and_across_shards(many, start_verify, tmp_path):
    out = shutil.copytree(many, tmp_path / "out")
    manifest = kit.manifest(out)
    first, second, third, *_ = manifest["shards"]
    shutil.copyfile(out / first["name"], out / second["name"])
    shutil.copyfile(*(out / "index" / shard["name"].replace(".tar", ".parquet") for shard in (first, second)))
    second.update(first | {"name": second["name"]})
    kit.write(out / "manifest.json", json.dumps(manifest))
    kit.write(out / third["name"], (out / third["name"]).read_bytes()[:-1] + b"x")

    process, _ = start_verify(out)
    (tmp_path / "go").touch()
    faults = dict(re.findall(r"Bad: (shard\S+): ([\w ]+\w)", kit.finish(process, 1)))
    assert faults == {second["name"]: "its keys are not unique", third["name"]: "it does not have its checksum"}


def test_ctrl_c_ends_the_workers_too(many, start_verify):
    process, workers = start_verify(many)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in kit.finish(process, 130)
    assert all(map(kit.is_gone, workers))


def test_a_killed_worker_is_an_error_and_no_verdict(many, start_verify):
    process, workers = start_verify(many)
    workers[0].kill()
    output = kit.finish(process, 1)
    assert "a process that checked shards died" in output
    assert "Bad" not in output
    assert "Traceback" not in output
