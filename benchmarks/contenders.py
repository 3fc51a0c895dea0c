"""The loaders of the row `loader`, each set up as its own documentation advises.

`python -m benchmarks.contenders NAME TARS BATCH COLUMN...` writes the samples in that loader's own format, if it has
one. It then reads one epoch for each line of its input, and prints the CPU seconds. All but wdsprep run in
.venv/readers, so each library is imported only where it is used.
"""

import contextlib
import dataclasses
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

Epoch = Callable[[], Iterable[Mapping[str, Any]]]
_SHUFFLE_BUFFER = 1000


@dataclasses.dataclass(frozen=True)
class Job:
    tars: Path
    batch_size: int
    members: dict[str, str]  # by column
    samples: int
    trimmed: dict[str, dict[str, Any]]  # the manifest's entries of the columns that are stored without padding

    @property
    def shards(self) -> list[str]:
        return sorted(map(str, self.tars.glob("shard-*.tar")))


def _samples(job: Job, shard: str) -> Iterator[dict[str, Any]]:
    """Only the columns that are read, so that a format of its own costs a loader nothing for the others."""
    import webdataset

    for sample in webdataset.WebDataset([shard], shardshuffle=False, workersplitter=None).decode():
        yield {name: sample[member] for name, member in job.members.items()}


def open_wdsprep(job: Job) -> Epoch:
    import wdsprep

    loader = wdsprep.Loader(job.tars, job.batch_size, columns=list(job.members))
    return lambda: loader


def open_webdataset(job: Job) -> Epoch:
    import webdataset

    members = tuple(job.members.values())
    samples = webdataset.WebDataset(job.shards, shardshuffle=100, select_files=lambda name: name.endswith(members))
    batches = samples.shuffle(_SHUFFLE_BUFFER).decode().to_tuple(*members).batched(job.batch_size)
    loader = webdataset.WebLoader(batches, batch_size=None)
    return lambda: (dict(zip(job.members, batch, strict=True)) for batch in loader)


def _collate_trimmed(job: Job, samples: list[dict[str, Any]]) -> dict[str, Any]:
    """What a careful user would write. Each caption goes straight to its place, unpacked by wdsprep's own code."""
    from wdsprep.dataset.codecs.states import unpack
    from wdsprep.dataset.columns import Column

    batch: dict[str, Any] = {}
    for name, entry in job.trimmed.items():
        column, rows = Column.from_json(entry), [sample.pop(name) for sample in samples]
        padded = np.empty((len(rows), entry["max_length"], entry["shape"][-1]), np.float16)
        for own, row in zip(padded, rows, strict=True):
            if column.dtype == "int8":
                unpack(column, row, own[: len(row)])
            else:
                own[: len(row)] = row
            own[len(row) :].view(np.uint8)[:] = 0
        lengths = torch.tensor([len(row) for row in rows])
        batch |= {name: torch.from_numpy(padded), "mask": torch.arange(entry["max_length"]) < lengths[:, None]}
    return batch | torch.utils.data.default_collate(samples)


def open_litdata(job: Job) -> Epoch:
    """Its own chunks, and not MDS. They hold NumPy arrays, which it reads many times as fast as tensors.

    The arrays are the very ones that wdsprep stores, so they are trimmed or in int8 if those are.
    """
    import litdata

    folder = f"{job.tars}-litdata"
    write = functools.partial(_samples, job)
    litdata.optimize(write, job.shards, folder, chunk_bytes="64MB", num_workers=1, verbose=False)
    # For samples just under a megabyte, its own choice decodes each of them twenty times in a shuffled epoch.
    batch_decode = 0 if job.trimmed else "auto"
    dataset = litdata.StreamingDataset(folder, shuffle=True, drop_last=True, batch_decode=batch_decode)
    collate = functools.partial(_collate_trimmed, job) if job.trimmed else None
    loader = litdata.StreamingDataLoader(dataset, batch_size=job.batch_size, collate_fn=collate)
    return lambda: loader


def open_streaming(job: Job) -> Epoch:
    """Its own writer's shards, with fixed shapes and no compression."""
    import streaming

    folder, encodings = f"{job.tars}-mds", {}
    for name, value in next(_samples(job, job.shards[0])).items():
        if isinstance(value, str):
            encodings[name] = "str"
        else:
            encodings[name] = f"ndarray:{value.dtype}:{','.join(map(str, value.shape))}"
    with streaming.MDSWriter(out=folder, columns=encodings) as writer:
        for shard in job.shards:
            for sample in _samples(job, shard):
                writer.write(sample)
    dataset = streaming.StreamingDataset(local=folder, batch_size=job.batch_size, shuffle=True)
    loader = streaming.StreamingDataLoader(dataset, batch_size=job.batch_size)
    return lambda: loader


def open_energon(job: Job) -> Epoch:
    from megatron import energon

    @energon.edataclass
    class Cooked(energon.Sample):
        values: dict[str, Any]

    @energon.stateless
    def cook(sample: dict[str, Any]) -> Cooked:
        values = {name: sample[member] for name, member in job.members.items()}
        return Cooked(**energon.basic_sample_keys(sample), values=values)

    class Encoder(energon.DefaultTaskEncoder):
        cookers = [energon.Cooker(cook)]

        def batch(self, samples: list[Cooked]) -> dict[str, Any]:
            return torch.utils.data.default_collate([sample.values for sample in samples])

    dataset = energon.get_train_dataset(
        job.tars,
        batch_size=job.batch_size,
        shuffle_buffer_size=_SHUFFLE_BUFFER,
        max_samples_per_sequence=100,
        task_encoder=Encoder(),
        worker_config=energon.WorkerConfig.default_worker_config(num_workers=0),
        repeat=False,
        part_filter=list(job.members.values()),
    )
    loader = energon.get_loader(dataset)
    return lambda: loader


LOADERS = {
    "wdsprep": open_wdsprep,
    "litdata": open_litdata,
    "streaming": open_streaming,
    "energon": open_energon,
    "webdataset": open_webdataset,
}


def _cpu_seconds(epoch: Epoch, job: Job) -> float:
    """Of all the process's threads, in user and system mode. Every loader must deliver the same."""
    start, count = time.process_time(), 0
    for batch in epoch():
        count += len(batch["latent"])
    seconds = time.process_time() - start
    arrays = [batch[name] for name, member in job.members.items() if member.endswith(".npy")]
    if count != job.samples or any(array.dtype != torch.float16 for array in arrays):
        raise RuntimeError(f"the loader gave {count} of {job.samples} samples, or no float16 tensors")
    return seconds


def main(name: str, tars: str, batch_size: str, *columns: str) -> None:
    manifest = json.loads(Path(tars, "manifest.json").read_text())
    members = {column: manifest["columns"][column]["member"] for column in columns}
    trimmed = {name: entry for name, entry in manifest["columns"].items() if entry.get("padding") == "trim"}
    job = Job(Path(tars), int(batch_size), members, manifest["samples"], trimmed)
    torch.set_num_threads(1)
    with contextlib.suppress(AttributeError):  # only Linux can
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not be taken for an answer
    epoch = LOADERS[name](job)
    for _ in sys.stdin:
        print(_cpu_seconds(epoch, job), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
