"""SmolVLM in a whole job, against a loop of transformers over single pictures. Both include loading the model."""

import functools
import io
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image

import wdsprep
from benchmarks.kit import Setup, line, race, verdict
from wdsprep.encoders.captioner import USUAL_PROMPT

MODEL, PHOTOS = "HuggingFaceTB/SmolVLM-256M-Instruct", 8
MAX_TOKENS = 768  # its captions are long. One that was cut off would be work for wdsprep alone, which asks again.
ONE_TILE = {"do_image_splitting": False}  # with its 17 tiles, a picture takes a CPU most of a minute


def _import_libraries() -> None:
    """Before the clock starts."""
    from transformers import Idefics3ForConditionalGeneration, Idefics3Processor, logging  # noqa: F401

    logging.set_verbosity_error()
    logging.disable_progress_bar()


def _plain(photos: list[bytes], device: str, dtype: torch.dtype) -> float:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    _import_libraries()
    start = time.perf_counter()
    processor = AutoProcessor.from_pretrained(MODEL, **ONE_TILE)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype, device_map=device)
    for photo in photos:
        picture = {"type": "image", "image": Image.open(io.BytesIO(photo)).convert("RGB")}
        chat = [{"role": "user", "content": [picture, {"type": "text", "text": USUAL_PROMPT}]}]
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs.to(device, dtype), max_new_tokens=MAX_TOKENS, do_sample=False)
        processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return len(photos) / (time.perf_counter() - start)


def _ours(tars: list[str], scratch: Path, device: str, precision: str) -> float:
    _import_libraries()
    captioner = {"model": MODEL, "max_tokens": MAX_TOKENS, "options": ONE_TILE}
    recipe, out = {"vae": "none", "captioners": {"long": captioner}}, tempfile.mkdtemp(dir=scratch)
    start = time.perf_counter()
    result = wdsprep.prepare(tars, out, recipe=recipe, device=device, precision=precision, quiet=True)
    return result.samples / (time.perf_counter() - start)


def run(setup: Setup) -> None:
    precision, dtype = ("bf16", torch.bfloat16) if setup.device == "cuda" else ("fp32", torch.float32)
    count = 4 * PHOTOS if setup.device == "cuda" else PHOTOS
    photos = [setup.photos[number % len(setup.photos)] for number in range(count)]
    tars = setup.tars("to-caption-here", 1, count, photos)
    contenders = {
        "plain": functools.partial(_plain, photos, setup.device, dtype),
        "ours": functools.partial(_ours, tars, setup.scratch, setup.device, precision),
    }
    rates = race(contenders, setup.rounds)
    line(f"transformers, {count} photos one by one, in {precision}", f"{rates['plain']:.2f} images/s")
    line("wdsprep, the same", f"{rates['ours']:.2f} images/s", verdict(rates["ours"] / rates["plain"], 1.5))
