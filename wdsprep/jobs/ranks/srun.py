"""Makes the tasks of a plain `srun` the ranks of one job, by setting the variables that torchrun would.

A script may give each task a command of its own, such as another `--out`. So task 0 first calls the roll, and only
the tasks that run its very command join it. Each of the others works alone.
"""

import contextlib
import hashlib
import json
import os
import re
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from wdsprep.jobs.ranks.store import KeyValueStore, LeaderLost, is_too_long, pause_between_looks, rank_timeout
from wdsprep.storage.liveness import AwakeTimer

_FIRST_PORT, _PORTS = 20000, 10000  # below the ports that Linux hands out by itself
_PORTS_PER_JOB = 7  # so that the first steps of neighbouring jobs do not meet
_TO_WORK_ALONE = "If each task is meant to work alone, set WORLD_SIZE=1"

Warn = Callable[[str], None]


class _Answer(NamedTuple):
    """What a task says at the roll call."""

    command: str  # a digest, since a command may hold credentials
    host: str
    token: str  # tells this process from an earlier one of the same task


class _Place(NamedTuple):
    """The fields are torchrun's variables."""

    RANK: int = 0
    WORLD_SIZE: int = 1
    LOCAL_RANK: int = 0
    LOCAL_WORLD_SIZE: int = 1


def unjoined_tasks() -> int:
    """How many tasks srun has started, or 1 if it is already settled how this process shares its work."""
    is_settled = "RANK" in os.environ or os.environ.get("WORLD_SIZE") == "1"
    is_typed_in = "SLURM_PTY_PORT" in os.environ and os.isatty(0)  # only task 0 of `srun --pty bash` gets a shell
    if is_settled or is_typed_in:
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))  # SLURM_NTASKS is also set where there is no srun


def first_host(nodes: str) -> str:
    """Of a list in Slurm's short form, such as `gpu[08-11,15],big1`."""
    with_first_numbers = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes)
    return with_first_numbers.partition(",")[0]


def _choose_address() -> str:
    """Sets where task 0 listens, unless the user has. Returns that address."""
    job, step = int(os.environ["SLURM_JOB_ID"]), int(os.environ["SLURM_STEP_ID"])
    host = os.environ.setdefault("MASTER_ADDR", first_host(os.environ["SLURM_STEP_NODELIST"]))
    port = os.environ.setdefault("MASTER_PORT", str(_FIRST_PORT + (_PORTS_PER_JOB * job + step) % _PORTS))
    return f"{host}:{port}"


def _places(members: Sequence[_Answer]) -> dict[_Answer, _Place]:
    on_host: dict[str, list[_Answer]] = {}
    for member in members:
        on_host.setdefault(member.host, []).append(member)
    return {
        member: _Place(rank, len(members), on_host[member.host].index(member), len(on_host[member.host]))
        for rank, member in enumerate(members)
    }


class _RollCall:
    def __init__(self, tasks: int, warn: Warn) -> None:
        self._task, self._tasks, self._warn = int(os.environ["SLURM_PROCID"]), tasks, warn
        self._prefix = f"wdsprep/srun/{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
        command = hashlib.sha256(json.dumps([os.getcwd(), *sys.argv[1:]]).encode()).hexdigest()
        self._own = _Answer(command, socket.gethostname(), uuid.uuid4().hex)

    def find_place(self) -> _Place:
        """Raises LeaderLost if task 0 cannot listen, or cannot be reached."""
        if self._task == 0:
            return self._call()
        return self._answer()

    def _has_come(self, key: str, timer: AwakeTimer, who: str) -> bool:
        def warn(text: str) -> None:
            self._warn(f"{text}. {_TO_WORK_ALONE}")

        while not self._store.has(f"{self._prefix}/{key}"):
            if is_too_long(timer.seconds(), who, warn):
                return False
            time.sleep(pause_between_looks(self._tasks if self._task else 1))
        return True

    def _call(self) -> _Place:
        self._store = KeyValueStore(host=True, warn=self._warn)
        timer, answers = AwakeTimer(), []
        for task in range(1, self._tasks):
            if self._has_come(f"answer/{task}", timer, f"srun's task {task}"):
                answers.append(_Answer(*json.loads(self._store.get(f"{self._prefix}/answer/{task}"))))
        places = _places([self._own, *(answer for answer in answers if answer.command == self._own.command)])
        if len(places) < self._tasks:
            self._warn(
                f"only {len(places):,} of srun's {self._tasks:,} tasks run this command and share its work. "
                "A task with another command works alone"
            )
        for answer in answers:
            self._store.set(f"{self._prefix}/place/{answer.token}", json.dumps(places.get(answer, _Place())))
        timer = AwakeTimer()
        for answer in answers:  # the store ends with this process, which may be soon
            self._has_come(f"heard/{answer.token}", timer, f"srun's task on {answer.host}")
        return places[self._own]

    def _answer(self) -> _Place:
        """The first store that it finds may be that of task 0's last command, which is about to close."""
        deadline = time.monotonic() + rank_timeout()
        while True:
            try:
                return self._ask_for_place()
            except LeaderLost:
                if time.monotonic() > deadline:
                    raise
            time.sleep(pause_between_looks(self._tasks))

    def _ask_for_place(self) -> _Place:
        self._store = KeyValueStore(host=False, warn=self._warn)
        self._store.set(f"{self._prefix}/answer/{self._task}", json.dumps(self._own))
        key = f"place/{self._own.token}"
        # It waits twice, since task 0 may itself wait out the time limit for a task that never comes.
        if not any(self._has_come(key, AwakeTimer(), "srun's task 0") for _ in range(2)):
            raise LeaderLost("task 0 has begun without this task")
        place = _Place(*json.loads(self._store.get(f"{self._prefix}/{key}")))
        self._store.set(f"{self._prefix}/heard/{self._own.token}", "")
        return place


@contextlib.contextmanager
def tasks_as_ranks(warn: Warn) -> Iterator[None]:
    """Surrounds a command. It does nothing unless srun has started several tasks with no launcher."""
    tasks = unjoined_tasks()
    if tasks == 1:
        yield
        return
    address = _choose_address()
    roll_call = _RollCall(tasks, warn)  # on task 0, it keeps the store open until the command is over
    try:
        place = roll_call.find_place()
    except LeaderLost as lost:
        problem = f"srun's tasks cannot meet at {address}: {lost}. MASTER_ADDR and MASTER_PORT name another address"
        is_run_by_every_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())  # and not by a task's script
        if is_run_by_every_task:
            raise ConnectionError(problem) from None
        warn(f"{problem}. This task goes on alone, and may repeat the others' work")
        place = _Place()
    os.environ.update({name: str(value) for name, value in place._asdict().items()})
    yield
