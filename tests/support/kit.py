"""Builders of test inputs, and readers of the output that use no wdsprep code."""

import functools
import hashlib
import io
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image, ImageCms

from stress.storm.store import free_port

ROOT = Path(__file__).parents[2]


def picture(seed, size=(48, 40)):
    """Smooth enough to survive JPEG, and different for every seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.BICUBIC)


def saved(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def jpeg(seed, size=(48, 40)):
    return saved(picture(seed, size), quality=95)


def swapped_profile():
    """sRGB with red and blue exchanged, so that the right result is known without a colour engine."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def tar_bytes(members, mode="w", **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, **options) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def write_tar(path, members, mode="w"):
    return write(path, tar_bytes(members, mode))


def pairs(ids):
    return {name: data for i in ids for name, data in ((f"{i:05d}.jpg", jpeg(i)), (f"{i:05d}.txt", f"caption {i}"))}


def write_tars(folder, count, size):
    for number in range(count):
        write_tar(folder / f"{number:03d}.tar", pairs(range(number * size, (number + 1) * size)))
    return folder


def _members(out):
    for shard in sorted(Path(out).glob("shard-*.tar")):
        with tarfile.open(shard) as tar:
            for member in tar:
                key, _, suffix = member.name.partition(".")
                yield key, suffix, tar.extractfile(member).read()


def samples(out):
    """Every sample of a dataset, through `tarfile`."""
    found = {}
    for key, suffix, data in _members(out):
        sample = found.setdefault(key, {"key": key})
        assert suffix.removesuffix(".npy") not in sample, f"{key}.{suffix} is stored twice"
        if suffix.endswith(".absent"):
            assert not data
        elif suffix.endswith(".npy"):
            sample[suffix[:-4]] = np.load(io.BytesIO(data))
        elif suffix.endswith(("png", "jpg")):
            sample[suffix] = np.asarray(Image.open(io.BytesIO(data)))
        else:
            sample[suffix] = data.decode() if suffix.endswith("txt") else json.loads(data)
    return list(found.values())


def captions(out):
    return [sample["txt"] for sample in samples(out)]


def numbered(ids):
    return [f"caption {i}" for i in ids]


def skips(out):
    files = sorted(Path(out).glob(".wdsprep/skipped/*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def manifest(out):
    return json.loads((Path(out) / "manifest.json").read_text())


def digests(out):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(out).glob("shard-*.tar")}


def runtime(out):
    """The VAE's form and precision, which must be the same for all units."""
    (only,) = manifest(out)["runtimes"]
    return only["forms"]["latent"], only["precisions"]["latent"]


def receipt_times(out):
    return {path.name: path.stat().st_mtime_ns for path in Path(out).glob(".wdsprep/receipts/*")}


def distance(ours, exact):
    ours, exact = np.asarray(ours, np.float64), np.asarray(exact, np.float64)
    assert ours.shape == exact.shape
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)


def psnr(a, b):
    a, b = np.asarray(a, float), np.asarray(b, float)
    assert a.shape == b.shape
    return 10 * np.log10(255**2 / max(np.mean((a - b) ** 2), 1e-10))


def center_crop(image, size, resample=Image.BICUBIC):
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return image.crop((left, top, left + side, top + side)).resize((size, size), resample)


def signed(pixels):
    """[H, W, 3] uint8 as the [1, 3, H, W] in [-1, 1] that a VAE takes."""
    return torch.from_numpy(np.array(pixels)).permute(2, 0, 1)[None].float() / 127.5 - 1


def small_vae(widths=(8, 8, 8, 8), **config):
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * len(widths)}
    blocks["up_block_types"] = ["UpDecoderBlock2D"] * len(widths)
    return diffusers.AutoencoderKL(block_out_channels=widths, **blocks, **{"norm_num_groups": 4} | config).eval()


def _heed_ctrl_c():
    """A shell starts a background job with SIGINT ignored, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def start(*arguments, launcher=(), module="wdsprep.encode", **environment):
    """`python -m wdsprep.encode`, or with `launcher` the same under torchrun with those flags."""
    prefix = ["-m", "torch.distributed.run", "--master_addr=127.0.0.1", *launcher] if launcher else []
    return subprocess.Popen(
        [sys.executable, *prefix, "-m", module, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | environment,
        preexec_fn=_heed_ctrl_c,
    )


def ranks(count):
    return [f"--nproc_per_node={count}", f"--master_port={free_port()}"]


def finish(process, status=0):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_first_time(path):
    """True once for each path, across processes."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def status_of(process, seconds=120):
    """Of a forked process, once it has ended."""
    process.join(seconds)
    return process.exitcode


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def die_at(step, job):
    """Runs `job` in a process that gets SIGKILL just before its step-th change to the folder."""

    def run():
        steps = itertools.count()

        def guarded(real, *arguments, **options):
            if os.path.exists(arguments[0]) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **options)

        for name in ("replace", "link", "unlink"):
            setattr(os, name, functools.partial(guarded, getattr(os, name)))
        job()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    assert status_of(process) in (0, -signal.SIGKILL)
    return process.exitcode != 0


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def stack(out, column="latent"):
    return np.stack([sample[column] for sample in samples(out)])


def everything_in(out):
    return b"".join(path.read_bytes() for path in Path(out).rglob("*") if path.is_file())


def parquet_bytes(columns, **options):
    import pyarrow.parquet

    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer, **options)
    return buffer.getvalue()


def zip_bytes(files, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def write_files(folder, files):
    for name, data in files.items():
        write(folder / name, data)
    return folder


def read_files(folder, under=""):
    return {f"{under}{x.relative_to(folder)}": x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def adm_crop(image, size):
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.BOX)
    scale = size / min(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.BICUBIC)
    left, top = (image.width - size) // 2, (image.height - size) // 2
    return image.crop((left, top, left + size, top + size))


def packed(folder, packing, files):
    """The files as a source named `in`: a folder, a zip, a tar or a tar.gz."""
    if packing == "folder":
        return write_files(folder / "in", files)
    if packing == "zip":
        return write(folder / "in.zip", zip_bytes(files))
    return write_tar(folder / f"in.{packing}", files, "w:gz" if packing == "tar.gz" else "w")


def caption_numbers(out):
    """Of captions such as "caption 7"."""
    return [int(caption.split()[1]) for caption in captions(out)]


def stored_members(out):
    """Each sample's members as they are stored, without its key."""
    found = {}
    for key, suffix, data in _members(out):
        found.setdefault(key, {})[suffix] = data
    return list(found.values())
