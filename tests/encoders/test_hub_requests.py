"""The Hub allows a thousand API calls in five minutes, so loading a model that is in the cache must make none."""

import json

import kit
import models
import pipelines
import pytest
import torch

from wdsprep.recipe.loading import load_recipe


def _sharded_vae(path):
    kit.small_vae().save_pretrained(path, max_shard_size="20kB")
    return {"vae": "own/name"}


def _sharded_text(path):
    models.t5().save_pretrained(path, max_shard_size="10kB")
    models.t5_tokenizer().save_pretrained(path)
    return {"text": {"t": "own/name"}}


def _pickled_vision(path):
    models.whole_clip().config.save_pretrained(path)
    torch.save(models.whole_clip().state_dict(), path / "pytorch_model.bin")
    return {"vision": {"v": "own/name"}}


def _open_clip_with_a_tokenizer_by_name(path):
    text = models.OPEN_CLIP["text_cfg"] | {"hf_tokenizer_name": "own/name", "vocab_size": 48, "pool_type": "last"}
    models.open_clip_folder(path, text_cfg=text)
    models.t5_tokenizer().save_pretrained(path)
    return {"text": {"t": "open_clip:hf-hub:own/name"}}


@pytest.mark.parametrize("save", [_sharded_vae, _sharded_text, _pickled_vision, _open_clip_with_a_tokenizer_by_name])
def test_no_kind_of_model_calls_the_api(tmp_path, hub, save):
    recipe = load_recipe({"vae": "none", "image": {"size": 32}} | save(tmp_path / "model"))
    hub.commit(kit.read_files(tmp_path / "model"))
    (encoder,) = recipe.bind()
    assert list(encoder.load(torch.device("cpu"), torch.float32).parameters())
    assert hub.api_calls() == []


def test_a_tokenizer_in_the_old_files_is_read_whole(tmp_path, hub, encode):
    """As SD's is published: vocab.json and merges.txt, with the token for padding in a file of its own."""
    tokenizer = models.clip_tokenizer("!")
    inner = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    files = {
        "vocab.json": json.dumps(inner["vocab"]),
        "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, inner["merges"])]),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "CLIPTokenizer", "model_max_length": 77}),
        "special_tokens_map.json": json.dumps({"pad_token": "!"}),
    }
    hub.commit({name: text.encode() for name, text in files.items()})
    out = encode(kit.write_tars(tmp_path / "in", 1, 1), {"text.t": {"model": "own/name", "outputs": ["tokens"]}})
    (sample,) = kit.samples(out)
    assert sample["t_tokens"].tolist() == tokenizer(sample["txt"], padding="max_length").input_ids
    assert hub.api_calls() == []


@pytest.mark.slow
def test_a_further_rank_asks_only_where_the_pipelines_branch_is(tmp_path, hub, encode):
    """This pipeline has a tokenizer and a processor. A text and a vision encoder lie in the same repository."""
    model = pipelines.saved(tmp_path / "model", "Qwen-Image-Edit Plus")
    models.save(model / "t5", models.t5(), models.t5_tokenizer())
    models.save(model / "clip", models.whole_clip())
    hub.commit(kit.read_files(model))
    files = {f"{n}.{side}.png": kit.saved(kit.picture(n), "PNG") for n in range(2) for side in ("target", "source")}
    kit.write_files(tmp_path / "in", files | {f"{n}.txt": b"a fox" for n in range(2)})
    fields = {"model": "own/name", "views.control.file": "source.png", "image.size": 32, "image.buckets": False}
    fields |= {"text.t.model": "own/name", "text.t.subfolder": "t5", "vision.v": "own/name/clip"}
    expected = kit.digests(encode(tmp_path / "in", fields, recipe=None))  # which fills the cache

    # Each rank sends a token of its own, by which the Hub's log tells them apart.
    kit.write(tmp_path / "as_rank.py", _AS_RANK)
    flags = [word for path, value in fields.items() for word in ("--set", f"{path}={value}")]
    flags += ["--device", "cpu", "--precision", "fp32", "--threads", 1, "--out", tmp_path / "out"]
    environment = {"HF_HUB_CACHE": str(tmp_path / "hub-cache"), "PYTHONPATH": f"{tmp_path}:{kit.ROOT}"}
    hub.log.clear()
    kit.finish(kit.start(tmp_path / "in", *flags, launcher=kit.ranks(2), module="as_rank", **environment))
    assert kit.digests(tmp_path / "out") == expected
    others = "kernels-community"  # on some CPUs, importing bitsandbytes asks the Hub for a kernel
    assert [call for call in hub.api_calls() if others not in call] == []
    of_the_second = [x.path for x in hub.log if x.token == "Bearer hf_rank1" and others not in x.path]
    assert of_the_second == ["own/name/resolve/main/model_index.json"]


_AS_RANK = """
import os
import runpy

os.environ |= {"HF_TOKEN": f"hf_rank{os.environ['RANK']}", "HF_HUB_DISABLE_TELEMETRY": "1"}
runpy.run_module("wdsprep.encode", run_name="__main__")
"""
