"""Holds a training step of examples/families.py against the step that the family's own pipeline takes."""

import contextlib
import inspect
from dataclasses import dataclass
from unittest import mock

import batches
import diffusers as df
import families
import kit
import noising
import pytest
import torch

# Their pipelines give the denoiser no padding for a single prompt.
UNPADDED = ("Qwen-Image", "Qwen-Image-Edit", "Qwen-Image-Edit Plus", "Qwen-Image 2.1", "ERNIE-Image")


class Reached(Exception):
    pass


def denoiser_of(pipeline):
    return pipeline.unet if hasattr(pipeline, "unet") else pipeline.transformer


def call_options(pipeline, **changes):
    """For one small image with no guidance."""
    options = {"height": 64, "width": 64, "num_frames": 1, "use_resolution_binning": False, "num_inference_steps": 2}
    options |= {"guidance_scale": float(isinstance(pipeline, df.PRXPipeline)), "true_cfg_scale": 1.0} | changes
    return {name: x for name, x in options.items() if name in inspect.signature(pipeline.__call__).parameters}


@contextlib.contextmanager
def calls_of(denoiser):
    """For each call, the arguments that have a value, by name."""
    calls, signature = [], inspect.signature(denoiser.forward)

    def note(_, positional, named):
        arguments = signature.bind(*positional, **named).arguments
        arguments |= arguments.pop("added_cond_kwargs", None) or {}
        unset = [name for name, x in arguments.items() if x is None or isinstance(x, dict) and not x]
        calls.append({name: x for name, x in arguments.items() if name not in ("return_dict", *unset)})

    with denoiser.register_forward_pre_hook(note, with_kwargs=True):
        yield calls


@dataclass
class Step:
    arguments: dict  # the denoiser's
    timestep: torch.Tensor  # the scheduler's
    prediction: torch.Tensor  # what the scheduler is given, in the shape of the latents
    mu: float | None  # the shift that the scheduler is told


def pipelines_step(pipeline, noisy, call):
    """`call` runs the pipeline, which gets `noisy` as its noise and starts in the middle of its timesteps."""
    scheduler, told = pipeline.scheduler, {}
    set_timesteps = scheduler.set_timesteps

    def from_the_middle(*positional, **named):
        told.update(named)
        set_timesteps(*positional, **named)
        scheduler.timesteps = scheduler.timesteps[[1, 1]]

    def stop(output, timestep, latents, *_, **__):
        raise Reached(output, timestep, latents)

    from_the_middle.__signature__ = inspect.signature(set_timesteps)
    with (
        mock.patch.object(inspect.getmodule(pipeline), "randn_tensor", lambda shape, **_: noisy.reshape(shape)),
        mock.patch.object(scheduler, "set_timesteps", from_the_middle),
        mock.patch.object(scheduler, "step", stop),
        calls_of(denoiser_of(pipeline)) as calls,
        pytest.raises(Reached) as reached,
    ):
        call()
    output, timestep, packed = reached.value.args
    # No two values of the noise are equal, so they show where the pipeline's packing has put each cell.
    prediction = torch.empty(noisy.numel())
    prediction[noisy.flatten().argsort()] = output.flatten()[packed.flatten().argsort()]
    (arguments,) = calls
    return Step(arguments, timestep, prediction.view_as(noisy), told.get("mu"))


def distinct_noise(like):
    order = torch.randperm(like.numel(), generator=torch.Generator().manual_seed(0))
    return torch.linspace(-2, 2, like.numel())[order].view(like.shape)


def our_step(pipeline, manifest, batch, noisy, timestep):
    """The prediction, the denoiser's arguments, and the number of tokens that the shift would go by."""
    target, tokens = object(), []

    def add_noise(latents, patch=2):
        assert torch.equal(latents, batch["latent"].float())
        tokens.append(latents[0, 0].numel() // patch**2)
        return noising.Noised(noisy, timestep.expand(len(noisy)), target)

    predict, denoiser = families.FAMILIES[batches.family_of(manifest)], denoiser_of(pipeline)
    with calls_of(denoiser) as calls:
        prediction, returned = predict(denoiser, batches.on_device(batch, manifest, "cpu", torch.float32), add_noise)
    assert returned is target
    return prediction, calls[0], tokens[0]


def one_row(family, batch, row):
    alone = {name: value[row : row + 1] for name, value in batch.items()}
    if family == "HiDream":
        alone["prompt2_hidden"] = batch["prompt2_hidden"][:, row : row + 1]
    if family in UNPADDED:
        length = int(alone["prompt_mask"].sum())
        alone |= {name: value[:, :length] for name, value in alone.items() if name.startswith("prompt_")}
    return alone


def _check_argument(name, ours, exact):
    if isinstance(exact, list) and torch.is_tensor(exact[0]):
        (ours,), (exact,) = ours, exact
    if not torch.is_tensor(exact):
        assert ours == exact, name
        return
    if name.endswith("_ids") and exact.ndim == 3:  # FLUX.2's denoiser reads the first row alone
        exact = exact[0]
    if name == "timestep" and exact.numel() != 1:  # Wan TI2V's pipeline repeats it for each token
        exact = exact.unique()
    assert ours.shape == (exact.shape or (1,)), name
    if "mask" in name:
        assert ours.dtype == exact.dtype, name
    if name.startswith("encoder_hidden_states") and "mask" not in name:  # states that are masked out are not stored
        exact = exact * ours.any(-1, keepdim=True)
    if exact.is_floating_point() and exact.any() and not name.endswith("_ids"):
        assert kit.distance(ours, exact.view_as(ours)) < 1e-3, name
    else:
        assert torch.equal(ours.double(), exact.view_as(ours).double()), name


def check_arguments(ours, exact):
    ours, exact = dict(ours), dict(exact)
    for name in ours.keys() ^ exact.keys():  # no mask is a mask of ones
        assert name.endswith("_mask"), name
        assert (ours | exact)[name].all(), name
    for name in ours.keys() & exact.keys():
        _check_argument(name, ours[name], exact[name])


def check(pipeline, manifest, batch, calls, *same_samples):
    """`calls` has a function for each sample, which runs the pipeline for it alone.

    The denoiser must get the same arguments for each sample, and predict the same in `batch` and in the other batches.
    Returns the pipeline's last step, and the number of tokens.
    """
    family, noisy, steps = batches.family_of(manifest), distinct_noise(batch["latent"]), []
    for row, call in enumerate(calls):
        steps.append(step := pipelines_step(pipeline, noisy[row : row + 1], call))
        alone = one_row(family, batch, row)
        _, arguments, tokens = our_step(pipeline, manifest, alone, noisy[row : row + 1], step.timestep)
        check_arguments(arguments, step.arguments)
    for each in (batch, *same_samples):
        predictions, _, _ = our_step(pipeline, manifest, each, noisy, step.timestep)
        for prediction, exact in zip(predictions, steps, strict=True):
            assert kit.distance(prediction, exact.prediction[0]) < 1e-3
    return step, tokens
