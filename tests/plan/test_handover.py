"""Commits with no lock, in every order of their steps, and with kills between them."""

import contextlib
import hashlib
import json
import tempfile
import threading
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from wdsprep.dataset import layout
from wdsprep.dataset.columns import RECORD
from wdsprep.dataset.manifest import Runtime, Shard
from wdsprep.errors import OutputError
from wdsprep.jobs.handover import clear_uploads
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.receipts import Receipt, Sums
from wdsprep.plan import completion
from wdsprep.plan.plan import Plan, load_plan
from wdsprep.recipe import Recipe
from wdsprep.records import Unit, Version
from wdsprep.run.drafting import Draft, freeze
from wdsprep.storage import Folder

SHARDS = [layout.shard_name(0, part) for part in range(2)]


class Killed(BaseException):
    pass


class Store(Folder):
    """One job's view of a dict. Each request waits for that job's turn. A move is a copy and then a delete."""

    url = "store"

    def __init__(self, files, spool, wait_for_turn):
        super().__init__()
        self.files, self.spool, self.step = files, spool, wait_for_turn

    def read(self, name):
        self.step()
        return self.files.get(name)

    def exists(self, name):
        return self.read(name) is not None

    def names(self, directory=""):
        self.step()
        prefix = directory and f"{directory}/"
        return sorted({x.removeprefix(prefix).partition("/")[0] for x in self.files if x.startswith(prefix)})

    def sizes(self):
        self.step()
        return {name: len(data) for name, data in self.files.items()}

    def publish(self, temporary, name):
        self.step()
        self.files[name] = temporary.path.read_bytes()

    def create(self, name, data):
        self.step()
        return self.files.setdefault(name, data) is data

    def move(self, old, new):
        self.step()
        if old in self.files:
            self.files[new] = self.files[old]
            self.remove(old)

    def copy(self, old, new):
        if not self.exists(new) and (data := self.read(old)) is not None:
            self.create(new, data)

    def remove(self, name):
        for file in [x for x in self.files if x.startswith(f"{name}/")] or [name]:
            self.step()
            self.files.pop(file, None)

    def remove_if(self, name, is_due):
        seen = self.read(name)
        if seen is None or not is_due():
            return False
        self.step()
        return self.files.get(name) == seen and bool(self.files.pop(name))

    local_copy = location = None


class Job:
    """Commits unit 0 with bytes of its own, one request for each call of `advance`."""

    def __init__(self, number, generation, files, spool):
        self.go, self.halted, self.is_killed, self.is_over = (
            threading.Semaphore(0),
            threading.Semaphore(0),
            False,
            False,
        )
        self.generation, self.has_succeeded = generation, False
        self.data, self.ledger = b"job %d" % number, Ledger(Store(files, spool, self.wait_for_turn))
        threading.Thread(target=self.run, daemon=True).start()
        self.halted.acquire()

    def wait_for_turn(self):
        self.halted.release()
        self.go.acquire()
        if self.is_killed:
            raise Killed

    def commit(self, recipe):
        folder, checksum = self.ledger.folder, hashlib.sha256(self.data).hexdigest()
        shards = [Shard(name=name, samples=1, bytes=5, sha256=checksum, buckets={}) for name in SHARDS]
        runtime = Runtime(device="cpu", precisions={}, forms={}, batch_size=1, threads=1)
        counts = {"read": 2, "written": 2, "skipped": {}, "notes": {}, "sums": Sums(), "partial": False, "damage": ""}
        receipt = Receipt(
            unit=0, identity=str(self.generation), recipe=recipe, shards=shards, runtime=runtime, **counts
        )
        files = {name: folder.temporary(self.data) for name in SHARDS}
        try:
            self.ledger.commit(receipt, files)
        finally:
            for file in files.values():
                file.discard()

    def work(self):
        self.ledger.follow(self.generation)
        self.ledger.folder.create(layout.plan_name(self.generation), b"plan")
        clear_uploads(self.ledger.folder, before=self.generation)
        self.commit("")
        return True

    def run(self):
        with contextlib.suppress(Killed, OutputError):
            self.has_succeeded = self.work()
        self.is_over = True
        self.halted.release()

    def advance(self, steps):
        for _ in range(steps):
            if not self.is_over:
                self.go.release()
                self.halted.acquire()


def receipt_if_sound(files):
    """Fails if there is a receipt whose shards are not its own."""
    data = files.get(layout.receipt_name(0))
    receipt = data and Receipt.model_validate_json(data)
    for shard in receipt.shards if receipt else ():
        assert hashlib.sha256(files[shard.name]).hexdigest() == shard.sha256
    return receipt


@settings(max_examples=400)
@given(
    st.lists(st.integers(0, 1), min_size=3, max_size=3),
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 20)), min_size=4, max_size=14),
    st.sets(st.integers(0, 2), max_size=2),
)
def test_a_receipt_always_vouches_for_the_bytes_that_are_there(generations, turns, killed):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as spool:
        files = {}
        jobs = [Job(number, generation, files, Path(spool)) for number, generation in enumerate(generations)]
        for number in killed:
            turns = [*turns, (number, 0)]
        for number, steps in [*turns, *((number, 500) for number in range(3))]:
            jobs[number].is_killed |= not steps
            for _ in range(steps):
                jobs[number].advance(1)
                receipt_if_sound(files)
                if jobs[number].is_over:
                    break
        assert all(job.is_over for job in jobs)
        newest = max(generations)
        for job in (job for job in jobs if job.generation == newest and not job.is_killed):
            assert job.has_succeeded
            assert receipt_if_sound(files).identity == str(newest)


class Update(Job):
    """Takes the dataset to its generation, in which the one unit has another version. Only one job saves each plan."""

    def work(self):
        stored = load_plan(self.ledger.folder)
        is_planned = bool(stored) and stored.generation == self.generation
        is_next = (stored.generation + 1 if stored else 0) == self.generation and self.data != b"job 9"
        if not (is_planned or is_next):
            return False
        units = [Unit("tar", "a.tar", Version(str(self.generation)), index=0)]
        plan = Plan(Recipe(), {}, [RECORD], [], units, generation=self.generation)
        freeze(Draft(plan, stored, named=None, redo={0: None} if is_next else {}), self.ledger)
        self.commit(plan.digest)
        receipts, missing = completion.audit(plan, self.ledger, units)
        return not missing and completion.finalize(plan, self.ledger, completion.summarize(plan, receipts))


def check_manifest(files):
    listed = {shard["name"]: shard["sha256"] for shard in json.loads(files[layout.MANIFEST])["shards"]}
    if layout.CHANGING not in files:
        assert listed == {name: hashlib.sha256(files[name]).hexdigest() for name in SHARDS}


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 90)), min_size=3, max_size=10))
def test_at_every_step_of_overlapping_updates_there_is_a_manifest_that_is_true_or_marked(monkeypatch, turns):
    """Two jobs share the first update, and a third overtakes them. Any step may be a job's last before a kill."""
    monkeypatch.setattr(completion, "_versions", dict)  # which takes longer than all the rest
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as spool:
        files = {}
        Update(0, 0, files, Path(spool)).advance(1000)
        jobs = [Update(number, generation, files, Path(spool)) for number, generation in ((1, 1), (9, 1), (2, 2))]
        for number, steps in [(0, 30), *turns, (2, 1000), (0, 1000), (1, 1000)]:
            while steps and not jobs[number].is_over:
                jobs[number].advance(1)
                check_manifest(files)
                steps -= 1
        assert any(job.has_succeeded for job in jobs)
        assert layout.CHANGING not in files
