"""How scripts/encode.sbatch numbers an array's parts, from the variables on Slurm's page "Job Array Support"."""

import os
import subprocess

import kit
import pytest


@pytest.fixture
def submit(tmp_path):
    """Runs the script for each index, with an `srun` that prints its arguments."""
    kit.write(tmp_path / "srun", '#!/bin/sh\nprintf "%s\\n" "$@"').chmod(0o755)
    kit.write(tmp_path / "scontrol", "#!/bin/sh\necho node08").chmod(0o755)
    job = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": 41, "SLURM_JOB_NODELIST": "node08"}
    job |= {"SLURM_JOB_NUM_NODES": 1, "SLURM_CPUS_PER_TASK": 4}

    def run_task(variables):
        command = ["bash", kit.ROOT / "scripts/encode.sbatch", "my data/{0..9}.tar", "--out", "*"]
        environment = {name: str(value) for name, value in (job | variables).items()}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    def run(indices, **variables):
        if indices is None:
            return run_task(variables)
        variables |= {"SLURM_ARRAY_TASK_MIN": min(indices), "SLURM_ARRAY_TASK_MAX": max(indices)}
        variables |= {"SLURM_ARRAY_TASK_COUNT": len(indices)}
        return [run_task(variables | {"SLURM_ARRAY_TASK_ID": index}) for index in indices]

    return run


def parts(tasks):
    assert [task.returncode for task in tasks] == [0] * len(tasks)
    return [task.stdout.partition("\n--part\n")[2].strip() for task in tasks]


def test_a_plain_job_gets_its_arguments_as_they_were_typed(submit):
    assert submit(None).stdout.endswith("\nwdsprep.encode\nmy data/{0..9}.tar\n--out\n*\n")


@pytest.mark.parametrize(("first", "last"), [(0, 15), (1, 16), (100, 102), (5, 5)])
def test_an_array_covers_every_part_wherever_it_starts(submit, first, last):
    count = last - first + 1
    assert parts(submit(range(first, last + 1))) == [f"{part}/{count}" for part in range(count)]


@pytest.mark.parametrize("whole", ["1-16", "01-016", "1-16%4"])
@pytest.mark.parametrize("again", [[3, 7], [16], [8, 9]])
def test_tasks_that_run_again_get_the_parts_that_they_had(submit, whole, again):
    assert parts(submit(again, WHOLE_ARRAY=whole)) == [f"{index - 1}/16" for index in again]


@pytest.mark.parametrize(
    ("indices", "whole", "words"),
    [
        ([3, 7], "", "have gaps"),
        ([1, 5], "", "have gaps"),
        ([0, 2, 4], "", "have gaps"),
        ([3], "16", "such as 1-16"),
        ([0, 17], "1-16", "is not in WHOLE_ARRAY=1-16"),
    ],
)
def test_a_task_whose_part_is_unknown_is_refused(submit, indices, whole, words):
    for task in submit(indices, WHOLE_ARRAY=whole):
        assert (task.returncode, task.stdout) == (2, "")
        assert words in task.stderr
