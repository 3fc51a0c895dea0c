"""Calls an editing pipeline as a user would."""

import contextlib
import inspect
from unittest import mock

import diffusers as df
import pytest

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


def call(pipeline, caption, controls, side):
    """For a square picture, with no guidance."""
    options = {"true_cfg_scale": 1.0, "max_area": side**2, "use_kv_cache": False}
    options = {name: x for name, x in options.items() if name in inspect.signature(pipeline.__call__).parameters}
    if _is_flux2(pipeline):
        shrink = pipeline.image_processor._resize_to_target_area  # its million is written into its code
        controls = [shrink(x, side**2) if x.width * x.height > side**2 else x for x in controls]
        options["guidance_scale"] = 1.0
    with _at_a_smaller_side(pipeline, side):
        image = controls if len(controls) > 1 else controls[0]
        pipeline(image=image, prompt=caption, height=side, width=side, num_inference_steps=2, **options)


def first_step(pipeline, caption, controls, side):
    """The arguments with which the pipeline first calls its denoiser, and what that gives."""

    def stop(_, positional, named, output):
        raise Reached(named, output[0])

    with pipeline.transformer.register_forward_hook(stop, with_kwargs=True), pytest.raises(Reached) as reached:
        call(pipeline, caption, controls, side)
    return reached.value.args
