"""Runs jobs under torchrun through a seeded storm of faults, and checks the dataset whenever one ends with 0.

    python stress/chaos.py --faults 100 [--nodes 2] [--outputs local s3] [--vae] [--video] [--seed 0] [--small-disk DIR]
    python stress/chaos.py --faults 0 --changes 100 [--outputs local s3] [--video] [--seed 0]

--changes plays so many rounds of changes in place on each output; see stress/storm/changes.py.
stress/storm/faults.py lists the faults. With --nodes 2, each node has a network namespace of its own, which needs
`unshare`, `nsenter` and `ip`. With --small-disk, a folder on a file system of a few dozen megabytes, the disk is really
filled; otherwise the ranks' writes are made to fail by a limit on file size. Linux only.
"""

import argparse
import contextlib
import fcntl
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import fsspec
import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from stress.storm import faults, network, store
from stress.storm.changes import Rounds
from stress.storm.episode import BATCH_SIZES, Episode, World
from stress.storm.jobs import Job, children, send
from stress.storm.oracle import Wrong
from stress.storm.sources import FILTER, SEEN, SIZES, VIDEO, Server, Sources
from wdsprep import UsageError, commands
from wdsprep.storage.output import names

TIMEOUTS = {"WDSPREP_STALL_TIMEOUT": "5", "WDSPREP_RANK_TIMEOUT": "15", "WDSPREP_NETWORK_TIMEOUT": "2"}
FAULTS_PER_START = 70
STORMY_STARTS = 3  # of each episode. Later ones get no fatal fault and no changed source.
MOST_STARTS = 12  # an episode that needs more makes no headway
SECONDS_PER_TAR = 3.0
_NEARLY_DONE = 0.9  # of the remote tars. One process then finishes in peace, since a storm would find no work to hit.


def _tiny_vae(folder: Path, for_clips: bool) -> str:
    import diffusers
    import torch

    torch.manual_seed(0)
    if for_clips:
        sizes = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1}
        diffusers.AutoencoderKLWan(latents_mean=[0.0] * 4, latents_std=[1.0] * 4, **sizes).save_pretrained(folder)
    else:
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
        diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=4, **blocks).save_pretrained(folder)
    return str(folder)


def recipe_flags(scratch: Path, with_vae: bool, with_video: bool) -> list[str]:
    (scratch / "poison.py").write_text(FILTER)
    fields = {"image.size": 8, "image.buckets": json.dumps(SIZES), "source.unit_size": 4}
    fields |= {"filter.use": f"['{scratch}/poison.py:keep']", "shard_bytes": 24_000}
    if with_video:
        (scratch / "seen.py").write_text(SEEN)
        fields["video"] = VIDEO
        fields["custom.seen.use"] = f"{scratch}/seen.py:Seen"
    else:
        fields["image.keep"] = "png"
    vae = _tiny_vae(scratch / "vae", with_video) if with_vae else "none"
    return [f"--vae={vae}", "--device=cpu", "--threads=1", *(f"--set={path}={x}" for path, x in fields.items())]


def run_calmly(world: World, remote_tars: int, with_video: bool) -> None:
    """Learns the bytes of undisturbed runs, and serves a small dataset for the Loader."""
    sources = Sources(world.server, world.scratch / "calm-sources", remote_tars, with_video)
    runs = {f"calm-{size}": [sources.remote, f"--batch-size={size}"] for size in BATCH_SIZES}
    for name, arguments in (runs | {"calm": [sources.names[-1]]}).items():
        if commands.run(["encode", *arguments, f"--out={world.scratch / name}", "--quiet", *world.recipe]):
            raise SystemExit("FAILED: an undisturbed run did not complete")
    for name in runs:
        for shard in json.loads((world.scratch / name / "manifest.json").read_text())["shards"]:
            world.calm.setdefault(shard["name"], set()).add(shard["sha256"])
    for path in filter(Path.is_file, (world.scratch / "calm").rglob("*")):
        world.server.files[str(path.relative_to(world.scratch))] = path.read_bytes()


def torment(episode: Episode, job: Job, count: int, kinds: faults.Weighted) -> None:
    """Deals passing faults, once the job is at work and for as long as it is."""
    world, before = episode.world, len(episode.receipts())
    episode.wait_until(lambda: len(episode.receipts()) > before or job not in episode.running, "a new receipt")
    goal = world.faults.total() + count
    while world.faults.total() < goal:
        target = next((each for each in episode.running if each.ranks()), None)  # the job, or one that has overtaken it
        if not target:
            return
        (name,) = world.dice.choices(list(kinds), [weight for _, weight in kinds.values()])
        if kinds[name][0](episode, target):
            world.faults[name] += 1
        time.sleep(world.dice.uniform(0.05, 0.4))
        episode.check_jobs_that_ended()


def _is_locked(episode: Episode) -> bool:
    time.sleep(0.1)  # a signal takes a moment to stop a process
    with contextlib.suppress(BlockingIOError), faults.outage(episode):
        with open(f"{episode.out}/{names.LOCK_GATE}", "ab") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return True


def frozen_older_job(episode: Episode) -> list[psutil.Process]:
    """A job with a limit, which is stopped as soon as it has saved its plan."""
    job = episode.start(ranks=0, flags=["--limit=150"], sources=[episode.sources.remote])
    plan = f"{episode.out}/.wdsprep/plans/000000.json"
    episode.wait_until(lambda: episode.filesystem.exists(plan) and job.workers(), "the older job's plan")
    processes = [*job.launchers, *children(job.launchers)]
    send(processes, signal.SIGSTOP)
    while episode.is_local and _is_locked(episode):  # all later jobs would wait for it, and give up
        send(processes, signal.SIGCONT)
        time.sleep(0.01)
        send(processes, signal.SIGSTOP)
    episode.set_aside(job)
    return processes


def play(episode: Episode, wanted: int, fatal_faults: Iterator[str]) -> None:
    """Starts the job again and again, until the dataset is complete."""
    world = episode.world
    world.server.seconds_per_tar = SECONDS_PER_TAR
    older = frozen_older_job(episode)
    for start in range(MOST_STARTS):
        count = min(FAULTS_PER_START, max(0, wanted - world.faults.total()))
        if len(episode.receipts()) > _NEARLY_DONE * len(episode.sources.items("remote")):
            count = 0
        is_stormy = start < STORMY_STARTS and count > 0
        world.server.seconds_per_tar = SECONDS_PER_TAR * bool(count) / (1 if is_stormy else 2)
        ranks = world.dice.choice([1, 2, 3] if world.network.nodes == 1 else [1, 1, 1, 2]) if count else 0
        # With both changes and overlaps, the job is mostly overtaken before its fatal fault.
        extras = world.dice.choice([faults.CHANGES, faults.OVERLAPS, faults.CHANGES | faults.OVERLAPS])
        job, kinds = episode.start(ranks), faults.PASSING | (extras if is_stormy else faults.OVERLAPS)
        torment(episode, job, count if start < MOST_STARTS // 2 else 0, kinds)
        world.server.seconds_per_tar = SECONDS_PER_TAR * is_stormy
        episode.let_brief_faults_pass()
        if is_stormy and job in episode.running and job.workers():
            for name in itertools.islice(fatal_faults, len(faults.FATAL)):
                if faults.FATAL[name](episode, job):
                    world.faults[name] += 1
                    break
        world.server.seconds_per_tar = 0
        episode.settle()
        state = f"{len(episode.receipts())} units done in {episode.out}"
        print(f"{world.faults.total()} faults; {world.network.nodes * ranks or 1} ranks; {state}", flush=True)
        if episode.is_complete:
            break
    else:
        raise Wrong(f"the dataset is not complete after {MOST_STARTS} starts")
    episode.take_back()
    send(older, signal.SIGCONT)
    world.faults["older job thawed after the end"] += 1
    episode.settle()
    if episode.is_local:
        status = commands.run(["encode", *episode.sources.names, f"--out={episode.out}", "--quiet", *world.recipe])
        if status or os.listdir(f"{episode.out}/.wdsprep/tmp"):
            raise Wrong("the finished job does not run again with 0, or leaves temporary files behind")


def storm(options: argparse.Namespace, exits: contextlib.ExitStack) -> World:
    scratch = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="storm-")))
    disk = exits.enter_context(tempfile.TemporaryDirectory(prefix="storm-", dir=options.small_disk))
    nodes = exits.enter_context(contextlib.closing(network.Namespaces() if options.nodes > 1 else network.Loopback()))
    os.environ["no_proxy"] = "*"
    environment, proxy, filesystems = TIMEOUTS | {"TMPDIR": str(scratch)}, None, {"local": fsspec.filesystem("file")}
    if "s3" in options.outputs:
        moto = exits.enter_context(store.moto_server())
        os.environ.update(store.client_environment(moto))
        proxy = exits.enter_context(contextlib.closing(store.StoreProxy(moto, nodes.servers)))
        environment |= store.client_environment(proxy.url)
        filesystems["s3"] = fsspec.filesystem("s3", use_listings_cache=False)
    recipe, dice = recipe_flags(scratch, options.vae, options.video), random.Random(options.seed)
    world = World(dice, nodes, Server(nodes.servers), scratch, recipe, environment, proxy, bool(options.small_disk))
    remote_tars = min(100, 30 + options.faults)
    run_calmly(world, remote_tars, options.video)

    fatal_faults = itertools.cycle(faults.FATAL)
    for number, output in enumerate(itertools.cycle(options.outputs)):
        if world.faults.total() >= options.faults:
            break
        out = f"{disk}/out-{number}"
        if output == "s3":
            filesystems[output].mkdir(f"storm-{number}")
            out = f"s3://storm-{number}/out"
        sources = Sources(world.server, scratch / str(number), remote_tars, options.video)
        episode = Episode(world, sources, out, filesystems[output])
        try:
            play(episode, options.faults, fatal_faults)
        except Wrong as wrong:
            raise SystemExit(f"{episode.abandon()}\nFAILED: {wrong}") from None
        finally:
            episode.abandon()
        filesystems[output].rm(out, recursive=True)
    return world


def storm_of_changes(options: argparse.Namespace, output: str, exits: contextlib.ExitStack) -> Counter[str]:
    scratch = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="storm-")))
    out, moto, filesystem = str(scratch / "out"), "", fsspec.filesystem("file")
    if output == "s3":
        out, moto = "s3://changes/out", exits.enter_context(store.moto_server())
        os.environ.update(store.client_environment(moto), no_proxy="*")
        filesystem = fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True)
        filesystem.mkdir("changes")
    rounds = Rounds(
        random.Random(options.seed), scratch, out, filesystem, moto, {"TMPDIR": str(scratch)}, options.video
    )
    exits.callback(rounds.abandon)
    for number in range(options.changes):
        try:
            rounds.play_one()
        except (Wrong, OSError, UsageError) as wrong:
            raise SystemExit("\n".join([*rounds.log, f"FAILED in round {number} on {output}: {wrong}"])) from None
    return rounds.counts


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--changes", type=int, default=0, help="rounds of add, drop and --update on each output")
    parser.add_argument("--nodes", type=int, choices=(1, 2), default=1)
    parser.add_argument("--outputs", nargs="+", choices=("local", "s3"), default=["local"])
    parser.add_argument("--vae", action="store_true", help="also store the latents of a tiny VAE")
    parser.add_argument("--video", action="store_true", help="half the files or more are videos")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small-disk", type=Path)
    options = parser.parse_args()
    if options.small_disk and psutil.disk_usage(str(options.small_disk)).total > 10**9:
        parser.error("--small-disk gets filled to the brim, so it must be a file system of under 1 GB")
    if options.nodes > 1:
        network.enter_own_namespace()
    for output in options.outputs if options.changes else ():
        with contextlib.ExitStack() as exits:
            counts = storm_of_changes(options, output, exits)
        print(f"Whole after {options.changes} rounds of changes on {output}: {_listed(+counts)}.", flush=True)
    if not options.faults:
        return
    with contextlib.ExitStack() as exits:
        world = storm(options, exits)
    print(f"Identical after {world.faults.total()} faults: {_listed(world.faults)}.")
    print(f"Of the jobs, {_listed(world.endings)}.")


if __name__ == "__main__":
    main()
