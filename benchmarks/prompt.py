"""--model with t5-small in a PixArt pipeline, against the pipeline's own padded encode_prompt."""

import functools
from typing import Any

from benchmarks.engine import ready_engine
from benchmarks.kit import Setup, line, race, verdict
from benchmarks.text import BATCH, MODEL, captions, random_t5, rate
from wdsprep.encoders.base import Rows
from wdsprep.recipe import Recipe
from wdsprep.records import Batch
from wdsprep.run.options import Options

PIPELINES = {"PixArtSigmaPipeline": 300, "PixArtAlphaPipeline": 120}  # with the length that each pads to


def _pipeline(kind: str, model: str) -> Any:
    import diffusers
    from transformers import AutoTokenizer, T5EncoderModel, logging

    logging.disable_progress_bar()
    parts = AutoTokenizer.from_pretrained(model), T5EncoderModel.from_pretrained(model)
    return getattr(diffusers, kind)(*parts, vae=None, transformer=None, scheduler=None)


@functools.cache
def _plain(kind: str, model: str, device: str) -> Any:
    pipeline = _pipeline(kind, model).to(device)

    def encode(captions: list[str]) -> Any:
        hidden, mask, *_ = pipeline.encode_prompt(captions, do_classifier_free_guidance=False, clean_caption=True)
        return hidden.half().cpu().numpy(), mask.cpu().numpy()

    return encode


@functools.cache
def _ours(folder: str, device: str) -> Any:
    (encoder,) = Recipe.model_validate({"model": folder, "vae": None}).bind()

    def inputs(captions: list[str]) -> Any:
        for caption in captions:
            encoder.check_caption(caption)
        return encoder.prepare(Rows((0, 0), captions, [], names=captions)).tensors

    engine = ready_engine(encoder, Options(device=device, precision="fp32"), BATCH, inputs(["a photo"]))
    return lambda captions: engine.encode(Batch(0, keys=captions, tensors=inputs(captions)))


def run(setup: Setup) -> None:
    model, texts = random_t5(setup) if setup.random_weights else MODEL, captions(setup)
    for kind, length in PIPELINES.items():
        _pipeline(kind, model).save_pretrained(setup.scratch / kind)
        contenders = {
            "plain": functools.partial(rate, functools.partial(_plain, kind), model, setup.device, texts),
            "ours": functools.partial(rate, _ours, str(setup.scratch / kind), setup.device, texts),
        }
        rates = race(contenders, setup.rounds)
        line(f"{kind}, {length} tokens, fp32, batches of {BATCH}", f"{rates['plain']:.0f} captions/s")
        line("wdsprep, the same", f"{rates['ours']:.0f} captions/s", verdict(rates["ours"] / rates["plain"], 8))
