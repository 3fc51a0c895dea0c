"""What the device's side does differently for clips: the check at the start, and the sizes of batches and calls."""

import dataclasses

import kit
import numpy as np
import pytest
import torch
import video_vaes
import videos

from wdsprep import UsageError
from wdsprep.dataset.codecs.arrays import to_npy
from wdsprep.dataset.shard import stored_size
from wdsprep.encoders.base import Rows
from wdsprep.encoders.forms import LIBRARY
from wdsprep.recipe import Recipe
from wdsprep.records import Batch
from wdsprep.run import sizing
from wdsprep.run.coordination.messages import Check, Placement
from wdsprep.run.device import chooser
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.model import Model
from wdsprep.run.device.models import Models
from wdsprep.run.device.tuning import Tuning
from wdsprep.run.options import Options

pytestmark = pytest.mark.slow
SIZE = 32, 48


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return video_vaes.saved("wan 2.1", tmp_path_factory.mktemp("wan"))


def bound(wan, frames=(5, 33), size="32x48", **vae):
    fields = {"vae": {"model": wan, **vae}, "image": {"size": size}, "video": {"frames": frames}}
    return Recipe.model_validate(fields).bind()[0]


def tensors_of(encoder, count, frames):
    clips = np.stack([videos.scene(n, frames, SIZE) for n in range(count)])
    rows = Rows(SIZE, [""] * count, [(0, n) for n in range(count)], list(clips), frames=frames)
    return {"pixels": clips, **encoder.prepare(rows).tensors}


def models_of(encoder, batch_size=2):
    options = Options(device="cpu", precision="bf16", form="library", threads=1)
    return Models([encoder], Hardware.detect(options), options, Tuning(batch_size=batch_size), print)


@pytest.mark.parametrize("first_frames", [None, 1, 5, 33], ids=["no sample", "stills", "short clips", "long clips"])
def test_the_check_has_the_start_of_one_moving_clip(wan, like_a_gpu, first_frames):
    encoder = bound(wan)
    first = [tensors_of(encoder, 3, 1), tensors_of(encoder, 3, first_frames)] if first_frames else []
    check = Check.model_validate_json(models_of(encoder).make_check(first).model_dump_json())
    ([clip],), (reference,) = (x["pixels"] for x in check.of("latent")), check.references["latent"]
    assert (clip.shape, reference["latent"].shape) == ((9, 48, 32, 3), (1, 4, 3, 6, 4))
    assert len({frame.tobytes() for frame in clip}) == 9
    assert not any(check.probes)  # no whole clip goes to the other ranks
    if first_frames == 33:
        assert np.array_equal(clip, first[1]["pixels"][0, :9])


def test_a_fault_that_only_clips_show_is_caught_though_the_first_samples_are_stills(wan, tamper):
    encoder = bound(wan)
    tamper(lambda net, pixels, z: z if net.dtype == torch.float32 else torch.cat([z[:, :, :2], -z[:, :, 2:]], 2))
    models = models_of(encoder)
    models.load(models.make_check([tensors_of(encoder, 3, 1)]))
    assert models.tuning.choices["latent"].precision == "fp32"


def test_a_cpu_checks_a_strip_and_the_race_counts_the_job_in_voxels(wan, monkeypatch):
    lengths, race, encoder = [], chooser.check_and_race, bound(wan)
    monkeypatch.setattr(chooser, "check_and_race", lambda *x, **named: lengths.append(x[4]) or race(*x, **named))
    models = models_of(encoder)
    models.load(check := models.make_check([tensors_of(encoder, 1, 33)], samples=100))
    assert check.of("latent")[0]["pixels"].shape == (1, 9, 16, 32, 3)
    assert lengths[0] == 100 * (33 * 48) // (9 * 16)


def short_of_memory(encoder, room, error=lambda: torch.OutOfMemoryError("out of memory")):
    """A model whose calls hold at most `room` frames at once, and the sizes of those that went through."""
    model, calls = Model(encoder, LIBRARY, "fp32", Hardware.detect(Options(device="cpu")), 4, print), []

    def allocate(net, inputs):
        count, frames = inputs[0].shape[:2]
        if count * min(frames, 4) > room:
            raise error()
        calls.append(count)

    model.net.register_forward_pre_hook(allocate)
    return model, calls


@pytest.mark.parametrize(
    ("count", "frames", "room", "expected"),
    [(6, 5, 99, [4, 2]), (20, 1, 99, [16, 4]), (3, 9, 5, [1, 1, 1]), (16, 1, 8, [8, 8]), (4, 1, 1, [1] * 4)],
)
def test_calls_go_by_the_frames_that_are_held_at_once(wan, like_a_gpu, count, frames, room, expected):
    encoder = bound(wan, latent="mean")
    (model, calls), pixels = short_of_memory(encoder, room), tensors_of(encoder, count, frames)["pixels"]
    latents = model.run({"pixels": torch.as_tensor(pixels)})["latent"]
    assert calls == expected
    assert kit.distance(latents, video_vaes.means(video_vaes.build("wan 2.1"), pixels)) < 1e-5


def test_a_batch_that_a_kernel_cannot_index_is_halved_too(wan, like_a_gpu):
    encoder = bound(wan, latent="mean")
    model, calls = short_of_memory(encoder, 8, lambda: RuntimeError("input tensor must fit into 32-bit index math"))
    model.run({"pixels": torch.as_tensor(tensors_of(encoder, 4, 5)["pixels"])})
    assert calls == [2, 2]


def test_a_single_clip_that_does_not_fit_is_an_error_with_its_fix(wan):
    encoder = bound(wan, latent="mean")
    model, _ = short_of_memory(encoder, 3)
    with pytest.raises(UsageError, match="a single sample in latent.*smaller --size, or --set vae.tiling=true"):
        model.run({"pixels": torch.as_tensor(tensors_of(encoder, 2, 5)["pixels"])})


@pytest.mark.parametrize(
    ("width", "height", "frames", "on_a_gpu", "on_a_cpu"),
    [(832, 480, 81, 1, 1), (1280, 720, 121, 1, 1), (256, 256, 81, 6, 6), (256, 256, 17, 8, 8), (128, 128, 17, 32, 8)],
)
def test_a_batch_of_clips_goes_by_voxels(wan, width, height, frames, on_a_gpu, on_a_cpu):
    card = Hardware(torch.device("cuda:0"), "card", ["fp16"], 1, Placement(device="cuda:0", cores=12))
    arguments = [bound(wan, frames, f"{width}x{height}")], width * height, 3 * width * height * frames
    assert card.clips_in_a_batch(*arguments) == on_a_gpu
    assert dataclasses.replace(card, device=torch.device("cpu")).clips_in_a_batch(*arguments) == on_a_cpu


def test_a_clips_size_is_known_with_no_model(wan):
    encoder = bound(wan)
    batch = Batch(0, (*SIZE, 33), ["a", "b"], tensors=tensors_of(encoder, 2, 33))
    expected = stored_size([to_npy(np.zeros((4, 9, 6, 4), np.float16))])
    assert sizing.sample_bytes(None, encoder.columns(), [batch]) == expected
