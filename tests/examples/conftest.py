import functools
from types import SimpleNamespace

import accelerate
import kit
import pipelines
import pytest
import torch
import train_lora

import wdsprep

CAPTIONS = ["a cat", "", "a long caption about a red fox, " * 6, 'a sign that says "OPEN"']
PHOTO, BUCKET = (240, 128), (96, 64)


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """Gives a family's small pipeline as `model`, and a `dataset` of four wide photos that it has encoded."""

    @functools.cache
    def prepare(family):
        folder = tmp_path_factory.mktemp("family")
        model = pipelines.saved(folder / "model", family)
        files = {f"{n}.png": kit.saved(kit.picture(n, PHOTO), "PNG") for n in range(len(CAPTIONS))}
        files |= {f"{n}.txt": caption for n, caption in enumerate(CAPTIONS)}
        fields = {"model": model, "image.size": BUCKET, "image.buckets": False}
        if family in pipelines.EDITORS:
            files |= {f"{n}.source.png": kit.saved(kit.picture(9 + n, PHOTO), "PNG") for n in range(len(CAPTIONS))}
            fields["views.control.file"] = "source.png"
        if family == "HiDream":  # its small denoiser magnifies float16's rounding to about 0.1%
            fields["prompt.store"] = "float32"
        options = {"device": "cpu", "precision": "fp32", "threads": 1, "quiet": True}
        wdsprep.prepare(kit.write_files(folder / "photos", files), folder / "latents", set=fields, **options)
        return SimpleNamespace(model=model, dataset=folder / "latents", photos=folder / "photos", fields=fields)

    return prepare


@pytest.fixture
def train(capfd, monkeypatch):
    """Runs the script in this process, and gives what it printed."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)

    def run(dataset, out, *flags, status=0):
        capfd.readouterr()
        try:
            train_lora.main([str(word) for word in (dataset, "--out", out, "--precision", "fp32", *flags)])
            actual = 0
        except SystemExit as stop:
            actual = stop.code
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        printed = "".join(capfd.readouterr())
        assert actual == status, printed
        return printed

    return run
