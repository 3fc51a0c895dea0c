"""Captioners that run in the rank: a model of transformers, and a plug-in."""

import gc
import shutil

import chats
import kit
import models
import pipelines
import pytest
import skimage.data
import torch
import transformers as tf
from chats import column
from PIL import Image

from wdsprep.encoders.captioner.answers import judged
from wdsprep.errors import UsageError

ALONE = {"vae": "none"}
PLUGIN = """
import chats

def make(word, device):
    def write(images, prompts):
        return [None if n == 1 else f"{word} {n}: {x}" for n, x in zip(map(chats.number_on, images), prompts)]
    return write

def too_few():
    return lambda images, prompts: ["One."]

def broken():
    return lambda images, prompts: 1 / 0
"""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return models.captioner(tmp_path_factory.mktemp("captioner"))


def plain_loop(name, images, prompts, max_tokens, **options):
    """As a model's card shows it. None for a text that does not end."""
    processor = tf.AutoProcessor.from_pretrained(name, **options)
    model = tf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    texts = []
    for image, prompt in zip(images, prompts, strict=True):
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
        inputs = processor(
            text=processor.apply_chat_template(chat, add_generation_prompt=True), images=[image], return_tensors="pt"
        )
        new = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        texts.append(processor.decode(new[:-1], skip_special_tokens=True).strip() if len(new) < max_tokens else None)
    return texts


def write_pictures(folder, images, captions):
    for number, (image, caption) in enumerate(zip(images, captions, strict=True)):
        kit.write_files(folder, {f"{number:02d}.png": kit.saved(image, "PNG"), f"{number:02d}.txt": caption})
    return folder


def test_batches_give_the_texts_of_a_plain_loop(tmp_path, encode, tiny):
    images, prompts = (
        [kit.picture(n, (40 + n, 60 - n)) for n in range(12)],
        ["ba ko " * (1 + n % 4) + "mi" for n in range(12)],
    )
    fields = {"captioners.long": {"model": str(tiny), "prompt": "{caption}", "max_tokens": 30}}
    out = encode(write_pictures(tmp_path / "in", images, prompts), fields, recipe=ALONE)
    ended = {n: text for n, text in enumerate(plain_loop(tiny, images, prompts, 30)) if text}
    assert len(set(ended.values())) >= 6
    assert {n: column(out)[n] for n in ended} == ended
    assert kit.manifest(out)["models"]["long"]["revision"].startswith("sha256:")


@pytest.mark.slow
def test_qwens_model_takes_batches_of_pictures_of_any_size(tmp_path, encode):
    torch.manual_seed(0)
    pipeline, picture = pipelines._qwen21()[1], "<|vision_start|><|image_pad|><|vision_end|>"
    model, processor = models.shaken(pipeline["text_encoder"]), pipeline["processor"]
    processor.chat_template = pipelines.CHAT.replace("{{ c.text }}", f"{{{{ c.text or '{picture}' }}}}")
    ends = [number for number in range(model.config.text_config.vocab_size) if number % 6 == 0]
    model.generation_config = tf.GenerationConfig(eos_token_id=ends, min_new_tokens=3)
    name = str(models.save(tmp_path / "qwen", model, processor))
    images, prompts = (
        [kit.picture(n, (64 + 32 * n, 96)) for n in range(6)],
        ["A cat. " * (n % 3) + str(n) for n in range(6)],
    )
    fields = {"captioners.long": {"model": name, "prompt": "{caption}", "max_tokens": 30}, "limits.skipped": 1}
    out = encode(write_pictures(tmp_path / "in", images, prompts), fields, recipe=ALONE)
    ended = {n: text for n, text in enumerate(plain_loop(name, images, prompts, 30)) if judged(text or "").text}
    assert len(set(ended.values())) >= 2
    assert {n: column(out)[n] for n in ended} == ended


@pytest.mark.slow
def test_an_answer_that_loops_does_not_hold_its_batch_up(tmp_path, encode, tiny):
    stuck = shutil.copytree(tiny, tmp_path / "stuck")
    only_one_word = {"suppress_tokens": list(range(48)), "eos_token_id": 3}
    kit.edit_json(stuck / "generation_config.json", lambda config: config | only_one_word)
    fields = {"captioners.long": {"model": str(stuck), "max_tokens": 10**6}, "limits.skipped": 1}
    out = encode(chats.write_tars(tmp_path / "in", 1, 2), fields, recipe=ALONE)
    assert (column(out), column(out, "long.fault.txt")) == (["", ""], ["looping", "looping"])


@pytest.mark.slow
def test_real_weights_give_the_texts_of_a_plain_loop(tmp_path, encode, real):
    name, prompt = real("HuggingFaceTB/SmolVLM-256M-Instruct"), "Describe this image in one short sentence."
    images, one_tile = (
        [Image.fromarray(x) for x in (skimage.data.chelsea(), skimage.data.coffee())],
        {"do_image_splitting": False},
    )
    fields = {"captioners.long": {"model": name, "prompt": prompt, "max_tokens": 48, "options": one_tile}}
    out = encode(write_pictures(tmp_path / "in", images, ["", ""]), fields, recipe=ALONE)
    assert column(out) == kit.captions(out) == plain_loop(name, images, [prompt] * 2, 48, **one_tile)
    assert "cat" in column(out)[0]


@pytest.mark.slow
def test_one_command_captions_and_encodes_with_one_model_at_a_time(tmp_path, encode, tiny, monkeypatch):
    from wdsprep.run.device.models import Models

    alive, load = [], Models.load

    def spy(self, check):
        alive.extend(x for x in gc.get_objects() if type(x) is tf.Idefics3ForConditionalGeneration)
        load(self, check)

    gc.collect()
    monkeypatch.setattr(Models, "load", spy)
    t5 = {
        "text.t5": {
            "model": str(models.save(tmp_path / "t5", models.t5(), models.t5_tokenizer())),
            "max_length": 64,
            "padding": "zeros",
        }
    }
    images = [kit.picture(n) for n in range(6)]
    source = write_pictures(tmp_path / "in", images, ["<image> <end_of_utterance>"] * 6)
    captioner = {"captioners.long": {"model": str(tiny), "prompt": "<image>{caption}"}, "source.caption": "long"}
    out = encode(source, t5 | captioner)
    assert not alive
    assert all(column(out))
    by_hand = encode(write_pictures(tmp_path / "by-hand", images, column(out)), t5)
    assert (kit.stack(out, "t5_hidden") == kit.stack(by_hand, "t5_hidden")).all()


@pytest.mark.slow
@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), ValueError("too narrow")])
def test_a_batch_that_fails_is_halved(tmp_path, encode, tiny, monkeypatch, error):
    source = write_pictures(tmp_path / "in", [kit.picture(n) for n in range(8)], ["ba"] * 7 + ["ba " * 90])
    fields, generate = {"captioners.long": {"model": str(tiny), "prompt": "{caption}"}}, tf.GenerationMixin.generate
    lacks_memory = isinstance(error, torch.OutOfMemoryError)

    def failing(self, **inputs):
        samples, tokens = inputs["input_ids"].shape
        if samples > 2 if lacks_memory else tokens > 90:
            raise error
        return generate(self, **inputs)

    monkeypatch.setattr(tf.GenerationMixin, "generate", failing)
    faults = [x["long.fault.txt"] for x in kit.samples(encode(source, fields, recipe=ALONE))]
    assert [fault == "refused" for fault in faults] == [False] * 7 + [not lacks_memory]


@pytest.mark.slow
def test_a_model_of_the_wrong_kind_is_an_error_before_any_unit(tmp_path, encode, tiny):
    source, out = chats.write_tars(tmp_path / "in", 1, 2), tmp_path / "out"
    t5, mute = (
        models.save(tmp_path / "t5", models.t5(), models.t5_tokenizer()),
        shutil.copytree(tiny, tmp_path / "mute"),
    )
    (mute / "chat_template.jinja").unlink()
    for entry, words in [
        ({"model": str(t5)}, "does not run from pictures to text"),
        ({"model": str(mute)}, "has no chat template"),
        ({"model": str(tiny), "options": {"do_image_spliting": False}}, "options has do_image_spliting"),
    ]:
        with pytest.raises(UsageError, match=words):
            encode(source, {"captioners.long": entry}, out=out, recipe=ALONE)
    assert not list(out.rglob("*.json"))


@pytest.mark.slow
def test_a_plugin_writes_captions(tmp_path, encode):
    source, file = chats.write_tars(tmp_path / "in", 1, 3), kit.write(tmp_path / "mine.py", PLUGIN)
    entry = {"use": f"{file}:make", "options": {"word": "Number"}, "prompt": "<{name}>"}
    out = encode(source, {"captioners.long": entry}, recipe=ALONE)
    assert column(out) == ["Number 0: <000>", "", "Number 2: <002>"]
    for name, words in ("too_few", "a text or None for each"), ("broken", "line 13: ZeroDivisionError"):
        with pytest.raises(UsageError, match=words):
            encode(source, {"captioners.long.use": f"{file}:{name}"}, recipe=ALONE)
