"""scripts/encode.sbatch and plain srun, on Slurm's real daemons."""

import os
import re

import kit
import pytest
import slurm as daemons

import wdsprep

pytestmark = pytest.mark.slow

SCRIPT = kit.ROOT / "scripts/encode.sbatch"
TASKS = int(os.environ.get("TEST_ARRAY_TASKS", "4"))  # each costs two imports of torch
FLAGS = ["--vae", "none", "--size", 32, "--workers", 1]

GATE = """
import pathlib, time

def passes(sample):
    while int(sample.key) >= int(pathlib.Path(__file__).with_name("open-below").read_text()):
        time.sleep(0.1)
    return True
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if daemons.why_not():
        pytest.skip(daemons.why_not())
    with daemons.cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


def samples_per_run(log):
    return sorted(map(int, re.findall(r"This run: (\d+) sample", log)))


def test_two_nodes_go_on_through_a_cancel_and_a_requeue(slurm, tmp_path, encode):
    source, out = kit.write_tars(tmp_path / "in", 12, 4), tmp_path / "out"
    gate = f"{kit.write(tmp_path / 'gate.py', GATE)}:passes"
    arguments = SCRIPT, source, "--out", out, *FLAGS, "--set", f"filter.use=[{gate}]"

    def let_through(units):
        kit.write(tmp_path / "next", str(4 * units)).replace(tmp_path / "open-below")

    let_through(4)
    job = slurm.submit(*arguments)
    slurm.wait_until(lambda: len(kit.receipt_times(out)) == 4, job)
    before_the_cancel = kit.receipt_times(out)
    assert slurm.wdsprep_processes()
    slurm.run("scancel", job)
    assert slurm.wait(job) == {"N/A": "CANCELLED"}
    slurm.wait_until(lambda: not slurm.wdsprep_processes())

    let_through(8)
    job = slurm.submit(*arguments)
    slurm.wait_until(lambda: len(kit.receipt_times(out)) == 8, job)
    before_the_requeue = kit.receipt_times(out)
    slurm.run("scontrol", "requeuehold", job)
    slurm.wait_until(lambda: slurm.states(job) == {"N/A": "PENDING"})
    let_through(12)
    slurm.run("scontrol", "release", job)
    assert slurm.wait(job) == {"N/A": "COMPLETED"}, slurm.log(job)

    assert re.findall(r"Units to encode: (\d+), on 2 x cpu", slurm.log(job)) == ["8", "4"]
    assert samples_per_run(slurm.log(job)) == [16]
    assert before_the_cancel.items() < before_the_requeue.items() < kit.receipt_times(out).items()
    assert kit.digests(out) == kit.digests(encode(source, {"vae": "none", "filter.use": [gate]}))
    assert list((out / ".wdsprep/tmp").iterdir()) == []


def test_an_array_from_1_and_then_only_its_failed_tasks(slurm, tmp_path, encode):
    source, out = kit.write_tars(tmp_path / "in", 2 * TASKS, 3), tmp_path / "out"
    arguments = "--nodes=1", SCRIPT, source, "--out", out, *FLAGS
    whole = {path: path.read_bytes() for path in (source / f"{TASKS + 1:03d}.tar", source / f"{TASKS + 3:03d}.tar")}
    for path, data in whole.items():
        path.write_bytes(data[:700])

    job = slurm.submit(f"--array=1-{TASKS}", *arguments)
    failed = [task for task, state in slurm.wait(job).items() if state != "COMPLETED"]
    assert sorted(failed) == ["2", "4"], slurm.log(job)
    assert samples_per_run(slurm.log(job)) == [3, 3] + [6] * (TASKS - 2)
    assert not (out / "manifest.json").exists()

    for path, data in whole.items():
        path.write_bytes(data)
    job = slurm.submit("--array=2,4", *arguments)
    assert slurm.wait(job) == {"2": "FAILED", "4": "FAILED"}
    assert slurm.log(job).count("WHOLE_ARRAY=") == 2

    job = slurm.submit("--array=2,4", *arguments, WHOLE_ARRAY=f"1-{TASKS}")
    assert slurm.wait(job) == {"2": "COMPLETED", "4": "COMPLETED"}, slurm.log(job)
    assert samples_per_run(slurm.log(job)) == [3, 3]
    assert kit.manifest(out)["samples"] == 6 * TASKS
    assert kit.digests(out) == kit.digests(encode(source, {"vae": "none"}))


def test_plain_srun_shares_the_work(slurm, tmp_path, encode):
    source, out = kit.write_tars(tmp_path / "in", 9, 4), tmp_path / "out"
    log = slurm.run(
        "srun", "--nodes=2", "--ntasks=3", "--gpus-per-task=1", "wdsprep", "encode", source, "--out", out, *FLAGS
    )
    assert "Units to encode: 9, on 3 x cpu" in log
    assert samples_per_run(log) == [36]
    assert "warning" not in log
    assert kit.digests(out) == kit.digests(encode(source, {"vae": "none"}))


def test_plain_srun_shares_a_download_and_a_remix(slurm, tmp_path):
    site = kit.write_files(tmp_path / "site", {f"{i}.jpg": kit.jpeg(i) for i in range(12)})
    source = kit.write(tmp_path / "urls.txt", "\n".join(f"http://127.0.0.1:8000/{i}.jpg" for i in range(12)))
    requests, raw, out = tmp_path / "requests.log", tmp_path / "raw", tmp_path / "out"
    serve = 'python -u -m http.server --bind 127.0.0.1 --directory "$1" 8000 >"$2" 2>&1 &'
    slurm.run("sh", "-c", serve, "sh", site, requests)
    kit.wait_for(lambda: requests.exists() and "Serving" in requests.read_text())
    srun = ("srun", "--nodes=2", "--ntasks=2", "wdsprep")
    units = ("--set", "source.unit_size=3", "--set", "source.download.private_hosts=true")

    slurm.run(*srun, "download", source, "--out", raw, *units)
    assert sorted(map(int, re.findall(r"GET /(\d+)\.jpg", requests.read_text()))) == list(range(12))
    slurm.run("wdsprep", "encode", source, "--out", out, "--raw", raw, *units, *FLAGS)
    assert kit.manifest(out)["samples"] == 12

    log = slurm.run(*srun, "remix", out, "--out", tmp_path / "shared", "--shuffle", 7, "--shard-samples", 2)
    assert log.count("Shards to write: 6") == 1
    alone = wdsprep.remix(out, tmp_path / "alone", shuffle=7, shard_samples=2, quiet=True)
    assert alone.complete
    assert kit.digests(tmp_path / "shared") == kit.digests(tmp_path / "alone")
