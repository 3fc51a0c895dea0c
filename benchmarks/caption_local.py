"""SmolVLM in a whole job, against a loop of transformers over single pictures. All captions end at 128 tokens."""

import functools
import io
import json
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image

import wdsprep
from benchmarks.kit import Setup, line, race, verdict
from wdsprep.encoders.captioner import USUAL_PROMPT

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}  # with its 17 tiles, a picture takes a CPU most of a minute


def _import_libraries() -> None:
    """Before the clock starts."""
    from transformers import Idefics3ForConditionalGeneration, Idefics3Processor, logging  # noqa: F401

    logging.set_verbosity_error()
    logging.disable_progress_bar()


def _plain(name: str, max_tokens: int, photos: list[bytes], device: str) -> float:
    """Without the time to load the model, which wdsprep's includes."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    _import_libraries()
    dtype, processor = (
        torch.bfloat16 if device == "cuda" else torch.float32,
        AutoProcessor.from_pretrained(name, **ONE_TILE),
    )
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, device_map=device)
    start = time.perf_counter()
    for photo in photos:
        picture = {"type": "image", "image": Image.open(io.BytesIO(photo)).convert("RGB")}
        chat = [{"role": "user", "content": [picture, {"type": "text", "text": USUAL_PROMPT}]}]
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs.to(device, dtype), max_new_tokens=max_tokens, do_sample=False)
        processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return len(photos) / (time.perf_counter() - start)


def _ours(name: str, max_tokens: int, tars: list[str], scratch: Path, device: str) -> float:
    _import_libraries()
    recipe = {"vae": "none", "captioners": {"long": {"model": name, "max_tokens": max_tokens, "options": ONE_TILE}}}
    out, precision, start = tempfile.mkdtemp(dir=scratch), "bf16" if device == "cuda" else "fp32", time.perf_counter()
    result = wdsprep.prepare(tars, out, recipe=recipe, device=device, precision=precision, quiet=True)
    return result.samples / (time.perf_counter() - start)


def compare(setup: Setup, name: str, max_tokens: int, every: int) -> None:
    """The loop takes only `every`-th photo."""
    count = 64 if setup.device == "cuda" else 16
    photos = [setup.photos[number % len(setup.photos)] for number in range(count)]
    tars = setup.tars("to-caption-here", 1, count, photos)
    contenders = {
        "plain": functools.partial(_plain, name, max_tokens, photos[::every], setup.device),
        "ours": functools.partial(_ours, name, max_tokens, tars, setup.scratch, setup.device),
    }
    rates = race(contenders, setup.rounds)
    line("transformers, one photo at a time", f"{rates['plain']:.3f} images/s")
    line(f"wdsprep, {count} photos", f"{rates['ours']:.3f} images/s", verdict(rates["ours"] / rates["plain"], 1.5))


def _made_to_end(folder: Path) -> str:
    """The model, but with its end token as the last that it may write. Left alone, it writes about 350."""
    from huggingface_hub import snapshot_download

    folder.mkdir()
    for file in Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])).iterdir():
        if file.name == "generation_config.json":
            config = json.loads(file.read_text())
            (folder / file.name).write_text(json.dumps(config | {"forced_eos_token_id": config["eos_token_id"]}))
        else:
            (folder / file.name).symlink_to(file)
    return str(folder)


def run(setup: Setup) -> None:
    compare(setup, _made_to_end(setup.scratch / "smolvlm"), max_tokens=128, every=4)
