"""The faults. Each is dealt to a running job, and tells whether it found something to hit."""

import contextlib
import fcntl
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

import wdsprep
from stress.storm.episode import PATIENCE, Episode
from stress.storm.jobs import Job, children, send
from stress.storm.oracle import Wrong
from stress.storm.store import LOSE_THE_ANSWER, Rule, no_fault
from wdsprep.storage.output import names

Fault = Callable[[Episode, Job], bool]
Weighted = dict[str, tuple[Fault, int]]  # by name: a fault, and how often it comes


def _one_of(episode: Episode, processes: Sequence[psutil.Process]) -> list[psutil.Process]:
    return episode.world.dice.sample(processes, min(1, len(processes)))


def _a_moment(episode: Episode) -> float:
    return episode.world.dice.uniform(0.3, 2.5)


def _freeze(episode: Episode, processes: Sequence[psutil.Process], seconds: float) -> bool:
    send(processes, signal.SIGSTOP)
    episode.later(seconds, lambda: send(processes, signal.SIGCONT))
    return bool(processes)


def _signal_one(number: signal.Signals, choices: Callable[[Job], Sequence[psutil.Process]]) -> Fault:
    def fault(episode: Episode, job: Job) -> bool:
        victims = _one_of(episode, choices(job))
        send(victims, number)
        return bool(victims)

    return fault


def freeze_worker(episode: Episode, job: Job) -> bool:
    return _freeze(episode, _one_of(episode, job.workers()), _a_moment(episode))


def freeze_rank(episode: Episode, job: Job) -> bool:
    return _freeze(episode, _one_of(episode, job.ranks()), _a_moment(episode))


def freeze_job(episode: Episode, job: Job) -> bool:
    """One of all that are running. It may stay away for longer than a worker may stall."""
    launchers = episode.world.dice.choice(list(episode.running)).launchers
    return _freeze(episode, [*launchers, *children(launchers, recursive=True)], 2 * _a_moment(episode))


def cut_connection(episode: Episode, job: Job) -> bool:
    server = episode.world.server
    server.was_cut.clear()
    server.cuts.release()
    return server.was_cut.wait(1) or not server.cuts.acquire(blocking=False)


def cut_link(episode: Episode, job: Job) -> bool:
    network = episode.world.network
    if network.nodes > 1:
        network.set_link(False)
        episode.later(_a_moment(episode), lambda: network.set_link(True))
    return network.nodes > 1


@contextlib.contextmanager
def outage(episode: Episode) -> Iterator[None]:
    """A local folder's lock is held. A store refuses, loses its answers, or lets requests through only afterwards."""
    proxy, over = episode.world.proxy, threading.Event()
    if episode.is_local or not proxy:
        with open(f"{episode.out}/{names.LOCK}", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
        return

    def delay(method: str, path: str) -> None:
        over.wait()

    rules: list[Rule] = [lambda method, path: 503, lambda method, path: LOSE_THE_ANSWER, delay]
    if proxy.rule is not no_fault:
        raise BlockingIOError
    proxy.rule = episode.world.dice.choice(rules)
    try:
        yield
    finally:
        proxy.rule = no_fault
        over.set()


def take_output_down(episode: Episode, job: Job) -> bool:
    exits = contextlib.ExitStack()
    with contextlib.suppress(BlockingIOError):  # it is down already
        exits.enter_context(outage(episode))
        episode.later(_a_moment(episode), exits.close)
        return True
    return False


def rewrite_source(episode: Episode, job: Job) -> bool:
    """The remote tar is one that is being read."""
    dice, sources = episode.world.dice, episode.sources
    items = [episode.world.server.last_served.removesuffix(".tar"), f"photo{dice.randrange(10**6)}"]
    sources.rewrite(dice.choice([*items, dice.choice(sources.items("local")), dice.choice(sources.items("photo"))]))
    return True


def rename_source(episode: Episode, job: Job) -> bool:
    episode.sources.rename(episode.world.dice.choice(episode.sources.items("local")))
    return True


def start_overlapping_job(episode: Episode, job: Job) -> bool:
    if len(episode.running) > 1:
        return False
    episode.start(ranks=0)
    return True


def kill_overlapping_job(episode: Episode, job: Job) -> bool:
    """Once it is at work."""
    victims = [rank for other in episode.running if other is not job and other.workers() for rank in other.ranks()]
    send(victims, signal.SIGKILL)
    return bool(victims)


def damage_cache(episode: Episode, job: Job) -> bool:
    """A Loader reads the undisturbed dataset through a cache, in which a caption then changes."""
    world = episode.world

    def captions(cache: str) -> list[str]:
        loader = wdsprep.Loader(f"{world.server.url}/calm", 1, columns=["txt"], shuffle=False, cache_dir=cache)
        return [caption for batch in loader for caption in batch["txt"]]

    with tempfile.TemporaryDirectory(dir=world.scratch) as cache:
        before = captions(cache)
        victim = world.dice.choice(before).encode()
        shard = min(path for path in Path(cache).rglob("*") if path.is_file() and victim in path.read_bytes())
        with open(shard, "r+b") as file:
            file.seek(shard.read_bytes().index(victim))
            file.write(b"X")
        if captions(cache) != before:
            raise Wrong("a Loader has passed on a damaged caption from its cache")
    return True


def fill_disk(episode: Episode, job: Job) -> bool:
    if not (episode.world.fills_the_disk and episode.is_local):
        for rank in job.ranks():
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))
        return True
    path, deadline = Path(episode.out).parent / "ballast", time.monotonic() + PATIENCE
    with open(path, "ab", buffering=0) as ballast:
        while not job.has_ended() and time.monotonic() < deadline:  # the job frees room as it fails
            try:
                ballast.write(bytes(2**16))
            except OSError:
                time.sleep(0.01)
    path.unlink()
    return True


def lasting_outage(episode: Episode, job: Job) -> bool:
    for _ in range(100):  # a job may have the lock just now
        with contextlib.suppress(BlockingIOError), outage(episode):
            episode.wait_until(lambda: not job.ranks(), "the ranks to give up on their output")
            return True
        time.sleep(0.05)
    return False


def lasting_cut(episode: Episode, job: Job) -> bool:
    network = episode.world.network
    if network.nodes > 1:
        network.set_link(False)
        episode.wait_until(lambda: not job.ranks(), "the ranks to give up on each other")
        network.set_link(True)
    return network.nodes > 1


def lasting_freeze(episode: Episode, job: Job) -> bool:
    """Of one rank, until all the others have given up."""
    if len(job.ranks()) < 2:
        return False
    victims = _one_of(episode, job.ranks())
    send(victims, signal.SIGSTOP)
    episode.wait_until(lambda: set(job.ranks()) <= set(victims), "the ranks to give up on a frozen one")
    send(victims, signal.SIGCONT)
    return True


PASSING: Weighted = {
    "SIGKILL to a worker": (_signal_one(signal.SIGKILL, Job.workers), 4),
    "worker frozen and thawed": (freeze_worker, 3),
    "worker frozen for good": (_signal_one(signal.SIGSTOP, Job.workers), 2),
    "rank frozen and thawed": (freeze_rank, 3),
    "job frozen and thawed": (freeze_job, 2),
    "connection cut": (cut_connection, 3),
    "link cut and mended": (cut_link, 2),
    "output down and up": (take_output_down, 3),
    "cache damaged": (damage_cache, 1),
}
OVERLAPS: Weighted = {
    "overlapping job": (start_overlapping_job, 6),
    "SIGKILL to an overlapping job": (kill_overlapping_job, 1),
}
CHANGES: Weighted = {
    "source rewritten": (rewrite_source, 4),
    "source renamed": (rename_source, 3),
}
FATAL: dict[str, Fault] = {
    "SIGKILL to a rank": _signal_one(signal.SIGKILL, Job.ranks),
    "full disk": fill_disk,
    "SIGKILL to a launcher": _signal_one(signal.SIGKILL, lambda job: job.launchers),
    "output down for good": lasting_outage,
    "SIGTERM to a launcher": _signal_one(signal.SIGTERM, lambda job: job.launchers),
    "link cut for good": lasting_cut,
    "SIGTERM to a rank": _signal_one(signal.SIGTERM, Job.ranks),
    "rank frozen for good": lasting_freeze,
}
