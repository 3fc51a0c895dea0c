"""Collated 4x32x32 latents with captions, shuffled, on one core, from the page cache."""

import functools
import time
from pathlib import Path

import torch
import webdataset

import wdsprep
from scripts.bench.kit import Setup, line, race, verdict
from scripts.bench.synthetic import make_plan, write_dataset
from wdsprep.format.columns import Column, Role
from wdsprep.recipe import Recipe

BATCH = 64


def _stock(path: Path) -> float:
    torch.set_num_threads(1)
    shards = webdataset.WebDataset(sorted(map(str, path.glob("shard-*.tar"))), shardshuffle=100)
    batches = (
        shards.shuffle(1000).decode(only=["latent.npy", "npy", "txt"]).to_tuple("latent.npy", "txt").batched(BATCH)
    )
    start = time.perf_counter()
    return sum(len(torch.from_numpy(latents)) for latents, _ in batches) / (time.perf_counter() - start)


def _ours(path: Path) -> float:
    torch.set_num_threads(1)
    loader, start = wdsprep.Loader(path, BATCH, columns=["latent", "txt"]), time.perf_counter()
    return sum(len(batch["latent"]) for batch in loader) / (time.perf_counter() - start)


def run(setup: Setup) -> None:
    write_dataset(
        path := setup.scratch / "latents",
        make_plan(8, [Column.array("latent", Role.LATENT, "float16", (4, 32, 32), view="image")], Recipe()),
        4000,
    )
    rates = race({x.__name__: functools.partial(x, path) for x in (_stock, _ours)}, setup.rounds)
    line(f"stock webdataset, batches of {BATCH}", f"{rates['_stock']:,.0f} samples/s")
    line("wdsprep.Loader", f"{rates['_ours']:,.0f} samples/s", verdict(rates["_ours"] / rates["_stock"], 8))
