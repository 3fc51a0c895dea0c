"""wdsprep's whole job in one form, and the loop that people write by hand."""

import io
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import webdataset
from diffusers import AutoencoderKL
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import wdsprep
from benchmarks.gpu_report.inputs import Setting
from benchmarks.gpu_report.meters import RunMeter, costliest_kernels, error_against_fp32
from wdsprep.media.images.spec import ImageSpec
from wdsprep.processes import unchanged, usable_cores
from wdsprep.run.device.engine import Engine, Flight
from wdsprep.run.rank import Rank


def _examine(setting: Setting, pixels: torch.Tensor, means: Callable[[], torch.Tensor]) -> dict[str, Any]:
    """The error and the kernels. If one of them cannot be had, the speed still stands."""
    measures: dict[str, Callable[[], Any]] = {
        "error": lambda: error_against_fp32(setting.vae, pixels, means()),
        "kernels": lambda: costliest_kernels(means, setting.device),
    }
    figures = {}
    for name, measure in measures.items():
        try:
            figures[name] = measure()
        except Exception as error:
            figures[f"{name}_failed"] = repr(error)
    return figures


def whole_job(setting: Setting, form: str) -> dict[str, Any]:
    """A real job, from tars to committed shards, which is stopped once it has run long enough."""
    meter, seen, land, run = RunMeter(setting.device, setting.seconds), dict[str, Any](), Engine.land, Rank.run

    def watched_run(rank: Rank, tasks: Any) -> Any:
        seen["rank"] = rank
        return run(rank, tasks)

    def watched_land(engine: Engine, flight: Flight) -> Any:
        landed = land(engine, flight)
        meter.count(len(landed.batch.keys))
        if call := flight.turns[0].call:
            seen.setdefault("inputs", call.inputs)
        if meter.has_enough:
            seen["rank"].tally.must_stop = True
        return landed

    with mock.patch.object(Rank, "run", watched_run), mock.patch.object(Engine, "land", watched_land):
        result = wdsprep.prepare(
            setting.tars,
            tempfile.mkdtemp(dir=setting.scratch),
            set={"vae.model": setting.vae, "image": setting.case.image},
            device=setting.device,
            form=form,
            batch_size=setting.case.batch_size,
            quiet=True,
        )
    if result.failures:
        raise RuntimeError(f"the job failed: {result.failures}")
    rank, pixels = seen["rank"], seen["inputs"]["pixels"]
    waits = {name: seconds / sum(rank.clock.seconds.values()) for name, seconds in rank.clock.seconds.items()}
    figures = meter.figures() | {"runtime": str(rank.runtime()), "waits": waits}
    no_noise = {"pixels": pixels, "latent/noise": torch.zeros_like(seen["inputs"]["latent/noise"])}
    return figures | _examine(setting, pixels, lambda: rank.engine.runners[0].run(no_noise)["latent"])


class _PlainBatches(IterableDataset[torch.Tensor]):
    """webdataset and Pillow, in as many workers as wdsprep gets. Each batch is uint8 [B, H, W, 3]."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.image = setting, ImageSpec.model_validate(setting.case.image)

    def __iter__(self) -> Iterator[torch.Tensor]:
        worker, waiting = get_worker_info(), defaultdict(list)
        assert worker
        tars = self.setting.tars[worker.id :: worker.num_workers]
        for sample in webdataset.WebDataset(tars, shardshuffle=False, workersplitter=None):
            image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
            size = self.image.output_size(image.size)
            waiting[size].append(np.asarray(ImageOps.fit(image, size, Image.Resampling.BICUBIC)))
            if len(waiting[size]) == self.setting.case.batch_size:
                yield torch.from_numpy(np.stack(waiting.pop(size)))


@torch.inference_mode()
def plain_loop(setting: Setting, compiled: bool) -> dict[str, Any]:
    """diffusers in fp16 behind a DataLoader, saving each batch with numpy. Compiled, it is also channels-last."""
    is_cuda, batches = setting.device != "cpu", _PlainBatches(setting)
    vae = AutoencoderKL.from_pretrained(setting.vae, torch_dtype=torch.float16 if is_cuda else torch.float32)
    vae, dtype, scale = vae.to(setting.device).eval(), vae.dtype, vae.config.scaling_factor
    layout = torch.channels_last if compiled else torch.contiguous_format
    if compiled:
        vae.encoder = torch.compile(vae.encoder.to(memory_format=layout), dynamic=len(batches.image.sizes) > 1)

    def posterior(pixels: torch.Tensor) -> Any:
        x = pixels.permute(0, 3, 1, 2).float() / 127.5 - 1
        return vae.encode(x.to(dtype, memory_format=layout)).latent_dist

    for width, height in batches.image.sizes:  # so that nothing is compiled or planned while it is timed
        posterior(torch.zeros(setting.case.batch_size, height, width, 3, dtype=torch.uint8, device=setting.device))
    workers = max(1, min(16, usable_cores() - 1, len(setting.tars)))
    loader = DataLoader(
        batches, None, num_workers=workers, collate_fn=unchanged, pin_memory=is_cuda, multiprocessing_context="fork"
    )
    meter = RunMeter(setting.device, setting.seconds)
    with tempfile.TemporaryFile(dir=setting.scratch) as file:
        for batch in loader:
            pixels = batch.to(setting.device, non_blocking=True)
            np.save(file, (posterior(pixels).sample() * scale).half().cpu().numpy())
            meter.count(len(pixels))
            if meter.has_enough:
                break
    return meter.figures() | _examine(setting, pixels, lambda: posterior(pixels).mean.float() * scale)


@torch.inference_mode()
def attention_kernels(device: str, shapes: list[tuple[int, int, int]]) -> dict[str, Any]:
    """Milliseconds for the VAE's attention alone: the triton form's two products against torch's own kernel."""
    from wdsprep.encoders.vae.gpu.operations import attend

    kernels: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "two products": lambda x: attend(x, x, x, x.shape[2] ** -0.5),
        "torch": lambda x: torch.nn.functional.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None]),
    }
    figures: dict[str, Any] = {}
    for shape in shapes:
        x = torch.randn(shape, device=device, dtype=torch.float16)
        for name, kernel in kernels.items():
            kernel(x).sum().item()
            start = time.perf_counter()
            for _ in range(5):
                result = kernel(x)
            result.sum().item()
            figures.setdefault(" x ".join(map(str, shape)), {})[name] = (time.perf_counter() - start) / 5 * 1000
    return figures
