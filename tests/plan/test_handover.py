"""Commits with no lock, in every order of their steps, and with kills between them."""

import contextlib
import hashlib
import tempfile
import threading
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from wdsprep.dataset import layout
from wdsprep.dataset.manifest import Runtime, Shard
from wdsprep.errors import OutputError
from wdsprep.jobs.handover import clear_uploads
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.receipts import Receipt, Sums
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
        return sorted({x[len(directory) + 1 :].partition("/")[0] for x in self.files if x.startswith(f"{directory}/")})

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

    sizes = local_copy = location = None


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

    def run(self):
        folder, checksum = self.ledger.folder, hashlib.sha256(self.data).hexdigest()
        shards = [Shard(name=name, samples=1, bytes=5, sha256=checksum, buckets={}) for name in SHARDS]
        runtime = Runtime(device="cpu", precisions={}, forms={}, batch_size=1, threads=1)
        counts = {"read": 2, "written": 2, "skipped": {}, "notes": {}, "sums": Sums(), "partial": False, "damage": ""}
        receipt = Receipt(unit=0, identity=str(self.generation), recipe="", shards=shards, runtime=runtime, **counts)
        files = {name: folder.temporary(self.data) for name in SHARDS}
        with contextlib.suppress(Killed, OutputError):
            self.ledger.follow(self.generation)
            folder.create(layout.plan_name(self.generation), b"plan")
            clear_uploads(folder, before=self.generation)
            self.ledger.commit(receipt, files)
            self.has_succeeded = True
        for file in files.values():
            file.discard()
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
