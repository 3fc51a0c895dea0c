"""The whole job on clips against a plain diffusers loop, on the CPU, with Wan 2.1's VAE and random weights."""

import functools
import io
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import webdataset
from PIL import Image, ImageOps

import wdsprep
from benchmarks.job import steady_rate
from benchmarks.kit import Setup, ceiling, line, race, verdict
from benchmarks.launches import wan_21_architecture

# With fewer than 144 rows, torch would give diffusers' last level a slow convolution that real sizes never get.
SIZE, SOURCE_SIZE, FPS = (256, 144), (640, 360), 16
LENGTHS = 5, 9, 13, 17
OUR_CLIPS, PLAIN_CLIPS = 8, 2


def _video(photo: bytes) -> bytes:
    """Two seconds of H.264 that pan across a photo."""
    (width, height), frames, file = SOURCE_SIZE, 2 * FPS, io.BytesIO()
    scene = np.array(ImageOps.fit(Image.open(io.BytesIO(photo)).convert("RGB"), (width + frames, height)))
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", FPS, width=width, height=height, options={"preset": "veryfast"})
        for left in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, left : left + width].copy(), "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _tars(setup: Setup) -> list[str]:
    """With one video each, so that each clip has a receipt."""
    paths = [str(setup.scratch / f"clips-{number}.tar") for number in range(OUR_CLIPS)]
    for number, (path, photo) in enumerate(zip(paths, itertools.cycle(setup.photos))):
        with open(path, "wb") as file, webdataset.TarWriter(file, mtime=0) as writer:
            writer.write({"__key__": f"{number:09d}", "mp4": _video(photo), "txt": "a slow pan"})
    return paths


@functools.cache
def _plain_vae(model: str) -> Any:
    from diffusers import AutoencoderKLWan

    vae = AutoencoderKLWan.from_pretrained(model).eval()
    with torch.inference_mode():
        vae.encode(torch.zeros(1, 3, 1, *SIZE[::-1]))  # warm-up
    return vae


def plain_loop(model: str, tars: list[str]) -> float:
    """Clips a second. It encodes only the longest length, and decodes no frame beyond it."""
    vae = _plain_vae(model)
    mean, std = (torch.tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    start = time.perf_counter()
    with tempfile.TemporaryFile() as file, torch.inference_mode():
        for (data,) in webdataset.WebDataset(tars, shardshuffle=False).to_tuple("mp4"):
            with av.open(io.BytesIO(data), "r") as container:
                frames = itertools.islice(container.decode(video=0), max(LENGTHS))
                clip = np.stack([frame.to_image().resize(SIZE, Image.Resampling.BICUBIC) for frame in frames])
            pixels = torch.from_numpy(clip).permute(3, 0, 1, 2).contiguous()[None] / 127.5 - 1
            np.save(file, ((vae.encode(pixels).latent_dist.sample() - mean) / std).half().numpy())
    return len(tars) / (time.perf_counter() - start)


def whole_job(model: str, tars: list[str], lengths: tuple[int, ...], scratch: Path) -> float:
    """Clips a second, from the first receipt to the last. It also prints the time of the whole call."""
    out, start = Path(tempfile.mkdtemp(dir=scratch)), time.perf_counter()
    fields = {"vae.model": model, "image.size": "{}x{}".format(*SIZE), "video": {"frames": lengths, "fps": FPS}}
    result = wdsprep.prepare(tars, out, set=fields, device="cpu", precision="fp32", quiet=True)
    seconds, rate = time.perf_counter() - start, steady_rate(result.samples, out)
    if result.samples != len(tars):
        raise SystemExit(f"the job stored {result.samples} clips of {len(tars)} videos")
    start_up = f"of which {seconds - len(tars) / rate:.0f} s are its start and end"
    line(f"a job of {len(tars)} clips with --frames {','.join(map(str, lengths))}", f"{seconds:.0f} s", start_up)
    return rate


def run(setup: Setup) -> None:
    if setup.device != "cpu":
        line("on a GPU, `make gpu-report` times clips", "")
        return
    wan_21_architecture().save_pretrained(model := str(setup.scratch / "wan"))
    tars, longest = _tars(setup), max(LENGTHS)
    contenders = {
        "longest": functools.partial(whole_job, model, tars, (longest,), setup.scratch),
        "all": functools.partial(whole_job, model, tars, LENGTHS, setup.scratch),
        "plain": functools.partial(plain_loop, model, tars[:PLAIN_CLIPS]),
    }
    seconds = {name: 1 / rate for name, rate in race(contenders, setup.rounds).items()}
    gain, cost = seconds["plain"] / seconds["longest"], seconds["all"] / seconds["longest"]
    line("wdsprep at {}x{}x{} in fp32, steady state".format(*SIZE, longest), f"{seconds['longest']:.2f} s a clip")
    line("plain diffusers loop, fp32", f"{seconds['plain']:.2f} s a clip", verdict(gain, 2))
    beside = f"{cost:.2f}x; {ceiling(cost, 1.1, 'x')}"
    line(f"wdsprep with {len(LENGTHS)} lengths, which the Loader cuts", f"{seconds['all']:.2f} s a clip", beside)
