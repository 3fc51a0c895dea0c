"""T5 at length 256 with its mask, against padding every caption."""

import functools
import json
import time
from typing import Any

import torch

from benchmarks.engine import ready_engine
from benchmarks.kit import Setup, line, race, verdict
from scripts.make_sample import PHOTOS
from wdsprep.encoders.base import Rows
from wdsprep.recipe import Recipe
from wdsprep.run.options import Options

MODEL, BATCH = "google-t5/t5-small", 32


def captions(setup: Setup) -> list[str]:
    """COCO's, if the images are its."""
    for path in setup.images.parent.glob("annotations/captions*.json") if setup.images else ():
        return [entry["caption"] for entry in json.loads(path.read_text())["annotations"]][:256]
    return [caption for caption, _ in PHOTOS.values()] * 16


def random_t5(setup: Setup) -> str:
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train_from_iterator(captions(setup), tokenizers.trainers.WordLevelTrainer(special_tokens=["_", "?"]))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_").save_pretrained(setup.scratch / "t5")
    transformers.T5EncoderModel(transformers.T5Config()).save_pretrained(setup.scratch / "t5")
    return str(setup.scratch / "t5")


@functools.cache
def _plain(model: str, device: str) -> Any:
    from transformers import AutoTokenizer, T5EncoderModel, logging

    logging.disable_progress_bar()
    tokenizer, net = AutoTokenizer.from_pretrained(model), T5EncoderModel.from_pretrained(model).to(device)

    def encode(captions: list[str]) -> Any:
        inputs = tokenizer(captions, padding="max_length", max_length=256, truncation=True, return_tensors="pt")
        return net(**inputs.to(device)).last_hidden_state.half().cpu().numpy()

    return encode


@functools.cache
def _ours(model: str, device: str) -> Any:
    from wdsprep.records import Batch

    text = {"t5": {"model": model, "max_length": 256, "outputs": ["hidden"]}}
    (encoder,) = Recipe.model_validate({"vae": None, "text": text}).bind()
    probe = encoder.prepare(Rows((0, 0), ["a photo"], [])).tensors
    engine = ready_engine(encoder, Options(device=device, precision="fp32"), BATCH, probe)

    def encode(captions: list[str]) -> Any:
        tensors = encoder.prepare(Rows((0, 0), captions, [])).tensors
        return engine.encode(Batch(0, (0, 0), captions, {}, tensors, [], {}, 0))

    return encode


@torch.inference_mode()
def rate(make: Any, model: str, device: str, captions: list[str]) -> float:
    encode = make(model, device)
    encode(captions[:BATCH])
    start = time.perf_counter()
    for first in range(0, len(captions), BATCH):
        encode(captions[first : first + BATCH])
    return len(captions) / (time.perf_counter() - start)


def run(setup: Setup) -> None:
    arguments = random_t5(setup) if setup.random_weights else MODEL, setup.device, captions(setup)
    rates = race({x.__name__: functools.partial(rate, x, *arguments) for x in (_plain, _ours)}, setup.rounds)
    line(f"transformers, t5-small in fp32, batches of {BATCH}", f"{rates['_plain']:.0f} captions/s")
    line("wdsprep, the same", f"{rates['_ours']:.0f} captions/s", verdict(rates["_ours"] / rates["_plain"], 8))
