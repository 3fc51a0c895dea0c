"""Qwen-Image's VAE and its language model, each timed alone on inputs that are already in memory."""

import gc
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.engine import ready_engine
from benchmarks.gpu_report.meters import costliest_kernels
from benchmarks.gpu_report.qwen_image import made_up_captions, random_language_model
from wdsprep.encoders.base import Rows
from wdsprep.recipe import Recipe
from wdsprep.records import Batch
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.model import Model
from wdsprep.run.options import Options

VAE_FORMS = ("triton", "2d", "library", "compiled")
_IMAGES, _CAPTIONS = 4, 32  # in a batch
_CAPTION_WORDS = {"short captions": 12, "long captions": 120}


@dataclass(frozen=True)
class Trial:
    pipeline: str  # a folder from `write_pipeline`
    device: str
    side: int  # of an image
    seconds: float  # how long to run


def seconds_per_call(call: Callable[[], Any], seconds: float) -> float:
    """`call` must wait for its result. The first call warms up, and does not count."""
    call()
    start, calls = time.perf_counter(), 0
    while calls < 2 or time.perf_counter() - start < seconds:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def distance(ours: Any, exact: Any) -> float:
    ours, exact = np.asarray(ours, np.float64), np.asarray(exact, np.float64)
    return float(np.linalg.norm(ours - exact) / np.linalg.norm(exact))


def vae_alone(trial: Trial, form: str) -> dict[str, Any]:
    """One form, in the precision that a job starts with. The error is that of one image against diffusers' fp32."""
    vae = {"model": f"{trial.pipeline}/vae", "latent": "mean", "normalize": False}
    (encoder,) = Recipe.model_validate({"vae": vae, "image": {"size": trial.side}}).bind()
    hardware, forms = Hardware.detect(Options(device=trial.device)), {x.name: x for x in encoder.forms}
    hardware.activate()
    torch.manual_seed(0)
    pixels = torch.randint(0, 256, (_IMAGES, trial.side, trial.side, 3), dtype=torch.uint8, device=hardware.device)
    exact = Model(encoder, forms["library"], "fp32", hardware, 1, print).run({"pixels": pixels[:1]})["latent"].cpu()
    model = Model(encoder, forms[form], hardware.precisions[0], hardware, _IMAGES, print)

    def encode() -> torch.Tensor:
        return model.run({"pixels": pixels})["latent"].cpu()

    figures = {
        "ms_per_image": 1000 * seconds_per_call(encode, trial.seconds) / _IMAGES,
        "precision": model.precision,
        "error": distance(encode()[:1], exact),
    }
    try:
        return figures | {"kernels": costliest_kernels(encode, trial.device)}
    except Exception as error:  # the time still stands
        return figures | {"kernels_failed": repr(error)}


EncodeCaptions = Callable[[list[str]], list[np.ndarray]]  # gives each caption's states, with no padding


def _wdspreps_text(trial: Trial) -> tuple[EncodeCaptions, str]:
    """Set up and checked as in a job. Also gives the form and the precision that were chosen."""
    (encoder,) = Recipe.model_validate({"model": trial.pipeline, "vae": None}).bind()

    def inputs(captions: list[str]) -> Any:
        return encoder.prepare(Rows((0, 0), captions, [], names=captions)).tensors

    def load(kind: Any, checkpoint: Any, dtype: torch.dtype, config: Any, device_map: torch.device) -> Any:
        return random_language_model(config, device_map, dtype)

    with mock.patch("wdsprep.encoders.layers.load_pretrained", load):
        engine = ready_engine(encoder, Options(device=trial.device), _CAPTIONS, inputs(made_up_captions(3, 12, 0)))

    def encode(captions: list[str]) -> list[np.ndarray]:
        return list(engine.encode(Batch(0, keys=captions, tensors=inputs(captions)))["prompt_hidden"])

    model = engine.runners[0].model
    return encode, f"{model.form.name}, {model.precision}"


def _plain_text(trial: Trial) -> EncodeCaptions:
    """diffusers' `encode_prompt`, in bf16 on a GPU."""
    import diffusers
    from transformers import AutoConfig, AutoTokenizer

    config = AutoConfig.from_pretrained(f"{trial.pipeline}/text_encoder")
    device, dtype = torch.device(trial.device), torch.float32 if trial.device == "cpu" else torch.bfloat16
    pipeline = diffusers.QwenImagePipeline(
        text_encoder=random_language_model(config, device, dtype),
        tokenizer=AutoTokenizer.from_pretrained(f"{trial.pipeline}/tokenizer"),
        **dict.fromkeys(("scheduler", "vae", "transformer")),
    )

    @torch.inference_mode()
    def encode(captions: list[str]) -> list[np.ndarray]:
        hidden, mask = pipeline.encode_prompt(captions, device)
        lengths = [hidden.shape[1]] * len(hidden) if mask is None else mask.sum(1).tolist()
        return [states[:length] for states, length in zip(hidden.half().cpu().numpy(), lengths, strict=True)]

    return encode


def _run_captions(encode: EncodeCaptions, words: int, seconds: float) -> tuple[float, list[np.ndarray]]:
    """Captions a second, and the states of one batch. A batch's captions all differ, so no result is reused."""
    batches = [made_up_captions(_CAPTIONS, words, seed) for seed in range(16)]
    turns = itertools.cycle(batches)
    return _CAPTIONS / seconds_per_call(lambda: encode(next(turns)), seconds), encode(batches[0])


def text_alone(trial: Trial) -> dict[str, Any]:
    """wdsprep's text path against plain `encode_prompt`. Only one copy of the model is on the device at a time."""
    encode, runtime = _wdspreps_text(trial)
    ours = {name: _run_captions(encode, words, trial.seconds) for name, words in _CAPTION_WORDS.items()}
    del encode
    gc.collect()
    encode, cases = _plain_text(trial), {}
    for name, (rate, states) in ours.items():
        plain_rate, plain_states = _run_captions(encode, _CAPTION_WORDS[name], trial.seconds)
        worst = max(distance(*pair) for pair in zip(states, plain_states, strict=True))
        cases[name] = {"captions_per_second": rate, "plain_captions_per_second": plain_rate, "distance": worst}
    return {"runtime": runtime, "cases": cases}
