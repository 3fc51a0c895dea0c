"""Calls an editing pipeline as a user would, and its denoiser as a training step would."""

import contextlib
import inspect
import math
from unittest import mock

import diffusers as df
import pytest
import torch
from torch.nn.functional import pixel_unshuffle

FAMILIES = ["FLUX.1 Kontext", "FLUX.2", "FLUX.2 Klein", "Qwen-Image-Edit", "Qwen-Image-Edit Plus", "Qwen-Image 2.1"]
TAKE_ONE = ("FLUX.1 Kontext", "Qwen-Image-Edit")


class Reached(Exception):
    pass


def with_token_types(pipeline):
    """Hands the processor's own `mm_token_type_ids` to the text encoder, as transformers 5 documents it."""
    processor, types = pipeline.processor, []
    process = type(processor).__call__

    def noted(self, *arguments, **options):
        inputs = process(self, *arguments, **options)
        types.append(inputs["mm_token_type_ids"])
        return inputs

    processor.__class__ = type("Noting", (type(processor),), {"__call__": noted})
    pipeline.text_encoder.register_forward_pre_hook(
        lambda _, positional, named: (positional, named | {"mm_token_type_ids": types[-1]}), with_kwargs=True
    )


def _is_flux2(pipeline):
    return isinstance(pipeline.transformer, df.Flux2Transformer2DModel)


def _at_a_smaller_side(pipeline, side):
    """The pipelines aim at a million pixels, which would take minutes here."""
    module = inspect.getmodule(pipeline)
    if sides := getattr(module, "calculate_dimensions", None):
        return mock.patch.object(
            module, "calculate_dimensions", lambda area, ratio: sides(side**2 if area == 1024**2 else area, ratio)
        )
    if sizes := getattr(module, "PREFERRED_KONTEXT_RESOLUTIONS", None):
        smaller = [(width * side // 1024, height * side // 1024) for width, height in sizes]
        return mock.patch.object(module, "PREFERRED_KONTEXT_RESOLUTIONS", smaller)
    return contextlib.nullcontext()


def first_step(pipeline, caption, controls, side):
    """The arguments with which the pipeline first calls its denoiser for a square picture, and what that gives."""
    if _is_flux2(pipeline):  # its million is written into its code
        shrink = pipeline.image_processor._resize_to_target_area
        controls = [shrink(x, side**2) if x.width * x.height > side**2 else x for x in controls]
    options = {"true_cfg_scale": 1.0, "max_area": side**2, "use_kv_cache": False}
    options = {name: x for name, x in options.items() if name in inspect.signature(pipeline.__call__).parameters}

    def stop(_, positional, named, output):
        raise Reached(named, output[0])

    with (
        _at_a_smaller_side(pipeline, side),
        pipeline.transformer.register_forward_hook(stop, with_kwargs=True),
        pytest.raises(Reached) as reached,
    ):
        image = controls if len(controls) > 1 else controls[0]
        pipeline(image=image, prompt=caption, height=side, width=side, num_inference_steps=2, **options)
    return reached.value.args


def _tokens(latents, patch):
    return pixel_unshuffle(latents.float(), patch).flatten(2).transpose(1, 2)


def _grid(latents, patch):
    return latents.shape[2] // patch, latents.shape[3] // patch


def _places(first, grid):
    """A row for each token: `first`, and then the token's row and column."""
    return torch.cartesian_prod(torch.tensor([first]), *map(torch.arange, grid))


def _is_qwen21(pipeline):
    return type(pipeline).__name__ == "QwenImage21Pipeline"


def _layout(pipeline, batch, grids):
    """What tells the denoiser where the tokens lie. The target's grid comes first."""
    count, length, _ = batch["prompt_hidden"].shape
    if _is_flux2(pipeline):
        places = torch.cat([_places(10 * number, grid) for number, grid in enumerate(grids)])
        text = torch.nn.functional.pad(torch.arange(length)[:, None], (3, 0))
        return {"img_ids": torch.nn.functional.pad(places, (0, 1)), "txt_ids": text}
    if isinstance(pipeline, df.FluxKontextPipeline):
        places = torch.cat([_places(number, grid) for number, grid in enumerate(grids)])
        pooled = batch["prompt_pooled"].float()
        return {"img_ids": places, "txt_ids": torch.zeros(length, 3), "pooled_projections": pooled}
    shapes, layout = [(1, *grid) for grid in grids], {"encoder_hidden_states_mask": batch["prompt_mask"]}
    if _is_qwen21(pipeline):
        target = torch.ones(count, grids[0][0] * grids[0][1] // 4, dtype=torch.bool)
        shapes, layout["img_mask"] = [*shapes[1:], shapes[0]], torch.cat([batch["prompt_image_mask"], target], 1)
    return layout | {"img_shapes": [shapes] * count}


def _target_part(pipeline, tokens, count):
    return tokens[:, -count:] if _is_qwen21(pipeline) else tokens[:, :count]


def _patch(pipeline):
    return 1 if _is_flux2(pipeline) or _is_qwen21(pipeline) else 2


def control_tokens(pipeline, batch, controls, steps):
    """The controls as the denoiser takes them: from a Loader's batch, and in the pipeline's own `steps`."""
    count = math.prod(_grid(batch["latent"], _patch(pipeline)))
    given = torch.cat([named["hidden_states"] for named, _ in steps])
    ours = torch.cat([_tokens(latents, _patch(pipeline)) for latents in controls], 1)
    return ours, given[:, :-count] if _is_qwen21(pipeline) else given[:, count:]


def _without_padding(batch, row):
    length = int(batch["prompt_mask"][row].sum())
    texts = {name: value[row : row + 1, :length] for name, value in batch.items() if name.startswith("prompt_")}
    return texts | {"latent": batch["latent"][row : row + 1]}


def _each_alone(pipeline, batch, controls, steps):
    """Qwen-Image 2.1's denoiser counts padding in the target's position, so only a text without any can agree."""
    assert (batch["prompt_image_mask"] == batch["prompt_image_mask"][0]).all()  # it goes by the first row alone
    results = [
        predictions(pipeline, _without_padding(batch, row), [x[row : row + 1] for x in controls], [step])
        for row, step in enumerate(steps)
    ]
    return tuple(map(torch.cat, zip(*results, strict=True)))


def predictions(pipeline, batch, controls, steps):
    """What the denoiser gives for the target's tokens: from a Loader's batch, and in the pipeline's own `steps`.

    `controls` are the batch's latents of them. Only the noise, the time and the guidance are taken from `steps`.
    """
    if _is_qwen21(pipeline) and not batch["prompt_mask"].all():
        return _each_alone(pipeline, batch, controls, steps)
    patch = _patch(pipeline)
    grids = [_grid(latents, patch) for latents in (batch["latent"], *controls)]
    count = grids[0][0] * grids[0][1]
    noise = torch.cat([_target_part(pipeline, given["hidden_states"], count) for given, _ in steps])
    tokens = [_tokens(latents, patch) for latents in controls]
    tokens = [*tokens, noise] if _is_qwen21(pipeline) else [noise, *tokens]
    scalars = [name for name in ("timestep", "guidance") if steps[0][0].get(name) is not None]
    ours = pipeline.transformer(
        hidden_states=torch.cat(tokens, 1),
        encoder_hidden_states=batch["prompt_hidden"].float(),
        **{name: steps[0][0][name].expand(len(steps)) for name in scalars},
        **_layout(pipeline, batch, grids),
    )[0]
    return _target_part(pipeline, ours, count), torch.cat([_target_part(pipeline, x, count) for _, x in steps])
