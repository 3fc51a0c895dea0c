"""Runs in .venv/readers: `outside.py READER RESULT JOB...` pickles what that project's own reader gives.

It first runs the reader's example from docs/exports.md. Each JOB is a folder and a split, joined by `=`.
"""

import json
import pickle
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

PAGE = Path(__file__).parents[2] / "docs/exports.md"


def run_example(reader):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (code,) = [block for block in blocks if f"import {reader}\n" in block]
    exec(code, globals())  # as a script's own code, so that a loader's workers can pickle its classes
    return globals()


def read_energon(folder, split, example):
    from megatron import energon

    columns = json.loads(Path(folder, split, "manifest.json").read_text())["columns"]

    @energon.edataclass
    class Whole(energon.Sample):
        values: dict

    @energon.stateless
    def cook_all(sample):
        values = {name: sample[column["member"]] for name, column in columns.items()}
        for name, column in columns.items():
            if "range_of" in column:  # the manual's cooker does the scaling
                pair = {"latent.npy": values[column["range_of"]], "latent_range.npy": values.pop(name)}
                values[column["range_of"]] = example["cook"](sample | pair).latent
        return Whole(**energon.basic_sample_keys(sample), values={"key": sample["__key__"], **values})

    class Encoder(energon.DefaultTaskEncoder):
        cookers = [energon.Cooker(cook_all)]
        decoder = energon.SampleDecoder(image_decode="torchrgb8")

        def batch(self, samples):
            return samples[0]

    options = {"task_encoder": Encoder(), "worker_config": energon.WorkerConfig.default_worker_config(0)}
    dataset = energon.get_val_dataset(folder, split_part=split or "train", batch_size=1, **options)
    return [sample.values for sample in energon.get_loader(dataset)]


def energon_example_batches(example):
    loader = example["energon"].get_loader(example["dataset"])
    return [(batch.__key__, batch.latent.numpy()) for batch, _ in zip(loader, range(12), strict=False)]


def read_streaming(folder, split, example):
    """Through a cache, since only then are the hashes checked."""
    options = {"local": tempfile.mkdtemp(), "split": split or None, "batch_size": 1, "validate_hash": "xxh64"}
    return list(example["streaming"].StreamingDataset(remote=folder, **options))


def read_litdata(folder, split, example):
    serializers = {"ndarray": example["MdsArrays"]()}
    return list(example["litdata"].StreamingDataset(str(Path(folder, split)), serializers=serializers))


def plain(value):
    if isinstance(value, Image.Image):
        return np.asarray(value).transpose(2, 0, 1)
    if hasattr(value, "numpy"):
        return value.numpy()
    return value


def main(reader, result, *jobs):
    example, found = run_example(reader), {}
    read = {"energon": read_energon, "streaming": read_streaming, "litdata": read_litdata}[reader]
    for job in jobs:
        samples = read(*job.split("="), example)
        found[job] = [{name: plain(value) for name, value in sample.items()} for sample in samples]
    if reader == "energon":
        found["batches"] = energon_example_batches(example)
    Path(result).write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
