"""Peak anonymous memory of each export, at 50,000 and at 500,000 small synthetic samples."""

import contextlib
import functools
import io
import shutil
from pathlib import Path

import numpy as np

from benchmarks.kit import Setup, ceiling, line, peak_memory

EXPORTS: tuple[str, ...] = (
    "energon",
    "mds",
    "hub",
    "npz",
    "pt",
    "npy",
    "hdf5",
    "features",
    "features.zip",
    "edm2.zip",
    "repa.zip",
)
EXPORTS += "webdataset", "table.parquet"


def _write(path: Path, samples: int, kind: str) -> None:
    from benchmarks.synthetic import make_plan, write_dataset
    from wdsprep.dataset.columns import Column, Role
    from wdsprep.recipe import Recipe
    from wdsprep.records import MAIN

    moments, input_range = kind != "plain", "unit" if kind == "edm2" else "signed"
    vae = {"latent": "moments", "input_range": input_range} if moments else {}
    recipe = Recipe.model_validate({"vae": vae, "text": {"t": "synthetic"}, "vision": {"v": "synthetic"}})
    channels = 2 if moments else 4
    info = {
        "content": vae.get("latent", "sample"),
        "input_range": input_range,
        "normalization": {"shift": [0] * channels, "scale": [1] * channels},
    }
    columns = [Column.array("latent", Role.LATENT, "float16", (4, 8, 8), encoder="latent", view=MAIN, settings=info)]
    if kind == "repa":
        columns.append(Column("png", Role.IMAGE, "image", view=MAIN))
    if not moments:
        text = functools.partial(Column.array, encoder="t", caption=0)
        columns += [
            text("t_tokens", Role.TOKENS, "int32", (8,)),
            text("t_hidden", Role.HIDDEN, "float16", (8, 8)),
            text("t_pooled", Role.POOLED, "float16", (8,)),
            Column.array("v_patches", Role.PATCHES, "float16", (8, 8), encoder="v", view=MAIN),
        ]
    path.mkdir()
    np.savez(path / "empty-caption.npz", t_hidden=np.zeros((8, 8), "f2"), t_pooled=np.zeros(8, "f2"))
    write_dataset(path, make_plan(samples // 10_000, columns, recipe, labels=True), 10_000)


def _export(*arguments: str) -> None:
    from wdsprep.commands import run as command

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors := io.StringIO()):
        if command(["export", *arguments]):
            raise RuntimeError(errors.getvalue())


def run(setup: Setup) -> None:
    sizes, out = (50_000, 500_000), setup.scratch / "exported"
    for samples in sizes:
        for kind in ("plain", "edm2", "repa"):
            _write(setup.scratch / f"{kind}-{samples}", samples, kind)
    for name in EXPORTS:
        format, peaks = name.partition(".")[0], []
        for samples in sizes:
            dataset = setup.scratch / f"{format if format in ('edm2', 'repa') else 'plain'}-{samples}"
            peaks.append(peak_memory(_export, str(dataset), "--format", format, "--out", str(out / name))[1])
            shutil.rmtree(out)
        growth = 100 * (peaks[1] / peaks[0] - 1)
        line(f"{name}: {peaks[0]:.0f} MB, then {peaks[1]:.0f} MB", f"{growth:+.1f}%", ceiling(growth, 20, "%"))
