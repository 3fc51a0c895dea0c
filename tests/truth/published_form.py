"""Turns a pipeline's folder that transformers 5 has saved into the form in which the models were published.

Both versions then read the same files. Version 4 would take its default for a key that it does not know.
"""

import json

import kit
import tokenizers
from safetensors.torch import load_file, save_file

# The tokenizers' classes in the published folders, where a small pipeline has another. Gemma's cannot take SmolLM2's
# vocabulary, so its families keep the class that only reads tokenizer.json.
_QWEN_FAMILIES = ("Qwen-Image", "Qwen-Image-Edit", "Qwen-Image-Edit Plus", "Z-Image", "HunyuanImage")
_QWEN_FAMILIES += ("HunyuanVideo 1.5", "HunyuanVideo 1.5 I2V")
_CHAT_CLASSES = dict.fromkeys(_QWEN_FAMILIES, "Qwen2Tokenizer") | {"FLUX.2": "LlamaTokenizerFast"}
_PLAIN_CLASS = "PreTrainedTokenizerFast"


def _with_earlier_rope(saved):
    config = {name: _with_earlier_rope(value) if isinstance(value, dict) else value for name, value in saved.items()}
    if rope := config.pop("rope_parameters", None):
        config["rope_theta"] = rope.pop("rope_theta")
        config["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
    return config


def _published_class(saved_class, family):
    if saved_class == "T5Tokenizer":
        return "T5TokenizerFast"
    if saved_class in ("CLIPTokenizer", "ByT5Tokenizer"):
        return saved_class
    return _CHAT_CLASSES.get(family, _PLAIN_CLASS)


def restate_tokenizer(folder, family=None):
    """Gives the tokenizer's class."""
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_text())
    kind = config["tokenizer_class"] = _published_class(config["tokenizer_class"], family)
    config.pop("backend", None)
    if "extra_special_tokens" in config:
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if family == "FLUX.2":  # Mistral's config leaves the side to the class
        del config["padding_side"]
        kit.edit_json(folder / "tokenizer.json", lambda saved: saved | {"padding": None})  # a used one saves its side
        config |= {"add_prefix_space": None, "add_bos_token": True, "legacy": True}
    if kind in ("CLIPTokenizer", "Qwen2Tokenizer"):  # these come as vocab.json and merges.txt
        whole = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        whole.model.save(str(folder))
        added = whole.get_added_tokens_decoder()
        config["added_tokens_decoder"] = {number: token.__getstate__() for number, token in added.items()}
        (folder / "tokenizer.json").unlink()
    path.write_text(json.dumps(config))
    return kind


def _split_processor_config(folder):
    """Version 4 has a file for each of a processor's parts."""
    path = folder / "processor_config.json"
    config = json.loads(path.read_text())
    for part, file in (("image", "preprocessor_config.json"), ("video", "video_preprocessor_config.json")):
        if settings := config.pop(f"{part}_processor", None):
            (folder / file).write_text(json.dumps(settings))
    path.write_text(json.dumps(config))


def _restate_clip_weights(folder):
    """Version 5 has dropped the outermost module of CLIPTextModel."""
    path = folder / "model.safetensors"
    save_file({f"text_model.{name}": x.clone() for name, x in load_file(path).items()}, path, {"format": "pt"})


def restate_pipeline(folder, family):
    index = json.loads((folder / "model_index.json").read_text())
    for path in folder.glob("text_encoder*/config.json"):
        kit.edit_json(path, _with_earlier_rope)
        if index[path.parent.name][1] == "CLIPTextModel":
            _restate_clip_weights(path.parent)
    for part in [path.parent for path in folder.glob("*/tokenizer_config.json")]:
        kind = restate_tokenizer(part, family)
        if (part / "processor_config.json").exists():
            _split_processor_config(part)
        else:
            index[part.name] = ["transformers", kind]
    (folder / "model_index.json").write_text(json.dumps(index))
