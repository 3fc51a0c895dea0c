"""Tasks of a plain srun, from the variables on srun's manual page. tests/scripts/test_slurm.py has the real daemons."""

import os
import socket
import subprocess
import sys

import kit
import pytest

from wdsprep.jobs.ranks.cluster import join_cluster
from wdsprep.jobs.ranks.srun import first_host, tasks_as_ranks, unjoined_tasks

FLAGS = ["--vae", "none", "--size", 32, "--workers", 1]


def step_of(tasks):
    step = {"SLURM_JOB_ID": "41", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "127.0.0.1"}
    return step | {"SLURM_STEP_NUM_TASKS": str(tasks), "MASTER_PORT": str(kit.free_port())}


def srun(*commands):
    """Starts a task for each list of arguments, and returns what each has printed."""
    step = step_of(len(commands))
    tasks = [kit.start(*command, **step, SLURM_PROCID=str(number)) for number, command in enumerate(commands)]
    return [kit.finish(task) for task in tasks]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu1", "gpu1"),
        ("big,gpu[08-11]", "big"),
        ("gpu[08-11,15],big1", "gpu08"),
        ("gpu[3,5]", "gpu3"),
        ("rack[1-2]-node[001-016]", "rack1-node001"),
    ],
)
def test_the_first_host_of_a_list(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize(
    ("variables", "tasks"),
    [
        ({}, 1),
        ({"SLURM_NTASKS": "8"}, 1),  # a batch script, which runs once
        ({"SLURM_STEP_NUM_TASKS": "8"}, 8),
        ({"SLURM_STEP_NUM_TASKS": "8", "RANK": "3"}, 1),  # srun has started torchrun
        ({"SLURM_STEP_NUM_TASKS": "8", "WORLD_SIZE": "1"}, 1),
    ],
)
def test_which_tasks_are_to_be_joined(monkeypatch, variables, tasks):
    monkeypatch.setattr(os, "environ", variables)
    assert unjoined_tasks() == tasks


@pytest.mark.slow
def test_tasks_with_one_command_share_its_work_and_another_works_alone(tmp_path, encode):
    source = kit.write_tars(tmp_path / "in", 5, 4)
    shared, own = ([source, "--out", tmp_path / name, *FLAGS] for name in ("shared", "own"))
    first, second, third = srun(shared, own, shared)
    assert "only 2 of srun's 3 tasks run this command" in first
    assert "Units to encode: 5, on 2 x cpu" in first
    assert "This run: 20 samples" in first  # so no unit was encoded twice
    assert "Units to encode: 5, on 1 x cpu" in second
    assert third == ""
    assert kit.digests(tmp_path / "shared") == kit.digests(encode(source, {"vae": "none"}))
    assert kit.digests(tmp_path / "own") == kit.digests(tmp_path / "shared")


def test_task_0_goes_on_without_a_task_that_never_runs_wdsprep(monkeypatch):
    variables = step_of(2) | {"SLURM_PROCID": "0", "WDSPREP_RANK_TIMEOUT": "2"}
    monkeypatch.setattr(os, "environ", variables)
    warnings = []
    with tasks_as_ranks(warnings.append):
        assert (variables["RANK"], variables["WORLD_SIZE"]) == ("0", "1")
    assert "waiting for srun's task 1" in warnings[0]
    assert "set WORLD_SIZE=1" in warnings[0]


def test_a_port_that_is_taken_is_an_error_that_names_the_fix(tmp_path):
    with socket.create_server(("", 0)) as taken:
        step = step_of(2) | {"SLURM_PROCID": "0", "MASTER_PORT": str(taken.getsockname()[1])}
        as_the_task = ["bash", "-c", 'SLURM_TASK_PID=$$ exec "$@"', "-"]
        command = [*as_the_task, sys.executable, "-m", "wdsprep.encode", tmp_path, "--out", tmp_path / "out"]
        done = subprocess.run(command, env=os.environ | step, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "error: srun's tasks cannot meet at 127.0.0.1:" in done.stderr
    assert "MASTER_PORT" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_python_call_is_told_that_it_repeats_the_work(monkeypatch):
    monkeypatch.setattr(os, "environ", step_of(4))
    warnings = []
    assert join_cluster(warnings.append).world == 1
    assert "start the script with torchrun" in warnings[0]
