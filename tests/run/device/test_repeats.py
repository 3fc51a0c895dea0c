"""Equal captions are encoded once in a unit, and each sample still gets its own caption's result."""

import kit
import models
import numpy as np
import pipelines
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wdsprep.encoders import texts
from wdsprep.encoders.prompt.encoder import PromptEncoder
from wdsprep.encoders.text.encoder import TextEncoder
from wdsprep.run.device import repeats

CAPTIONS = ["a cat", "", "two dogs on a beach " * 200, "a cat ", "a hen"]


def write_unit(path, numbers):
    files = {f"{n:03d}.jpg": kit.jpeg(0) for n in range(len(numbers))}
    files |= {f"{n:03d}.txt": CAPTIONS[number] for n, number in enumerate(numbers)}
    return kit.write_tar(path, sorted(files.items()))


@pytest.fixture
def encoded(monkeypatch):
    """The captions that have reached a model."""
    captions = []
    for kind in (TextEncoder, PromptEncoder):

        def noted(self, net, tensors, original=kind.encode):
            captions.extend(texts.unpack(tensors[self.captions_tensor]))
            return original(self, net, tensors)

        monkeypatch.setattr(kind, "encode", noted)
    return captions


@pytest.fixture(params=["text", "pipeline"])
def fields(request, tmp_path):
    if request.param == "text":
        return {"vae": "none", "text.t.padding": "trim"} | models.encoder_fields("t5 text", tmp_path / "t5")
    return {"vae": "none", "model": pipelines.saved(tmp_path / "model", "PixArt-Alpha")}


def test_each_caption_of_a_unit_is_encoded_once(tmp_path, encode, fields, encoded):
    numbers = np.random.default_rng(0).integers(0, len(CAPTIONS), 40).tolist()
    options = {"recipe": None, "batch_size": 4, "form": "library"}
    distinct = kit.samples(encode(write_unit(tmp_path / "distinct.tar", range(5)), fields, **options))
    for_five_samples = sorted(encoded)
    encoded.clear()
    out = encode(write_unit(tmp_path / "repeated.tar", [0, 1, 2, *numbers]), fields, **options)

    assert sorted(encoded) == for_five_samples
    for sample, number in zip(kit.samples(out), [0, 1, 2, *numbers], strict=True):
        assert sample["txt"] == distinct[number]["txt"]
        for name, exact in distinct[number].items():
            assert not isinstance(exact, np.ndarray) or kit.distance(sample[name], exact) < 1e-3
    assert list(kit.manifest(out)["notes"].values()).count(1 + numbers.count(2)) >= 1  # each cut sample is counted


@pytest.mark.slow
def test_a_units_bytes_do_not_depend_on_the_units_before_it(tmp_path, encode):
    """In a batch of another shape, a caption's last digits come out differently."""
    fields = {"vae": "none", "model": pipelines.saved(tmp_path / "model", "Lumina 2"), "prompt.store": "float32"}
    units = [write_unit(tmp_path / f"{n}.tar", x) for n, x in enumerate([[0, 3, 4, 1, 0], [0, 0, 2, 0, 0, 1], [4, 1]])]
    together = encode(units, fields, recipe=None, workers=2, batch_size=4)
    for part in (2, 1, 0):
        apart = encode(units, fields, tmp_path / "apart", recipe=None, workers=1, batch_size=4, part=(part, 3))
    assert kit.digests(apart) == kit.digests(together)


def test_a_caption_that_overflows_is_redone_for_all_its_samples(tmp_path, encode, monkeypatch):
    fields = {"vae": "none"} | models.encoder_fields("t5 text", tmp_path / "t5") | {"text.t.padding": "zeros"}
    original = TextEncoder.encode
    source = write_unit(tmp_path / "in.tar", [0, 1, 0, 4, 4, 0, 4, 4, 4, 1])
    exact = kit.stack(encode(source, fields, recipe=None), "t_hidden")

    def overflowing(self, net, tensors):
        outputs, captions = original(self, net, tensors), texts.unpack(tensors[self.captions_tensor])
        if net.dtype != torch.float32 and "a hen" in captions:
            outputs["t_hidden"][captions.index("a hen")] = torch.inf
        return outputs

    monkeypatch.setattr(TextEncoder, "encode", overflowing)
    out = encode(source, fields, recipe=None, precision="bf16", batch_size=4)
    assert kit.manifest(out)["notes"]["t_widened"] == 1
    assert max(map(kit.distance, kit.stack(out, "t_hidden"), exact)) < 0.05


@given(st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=6), max_size=20), st.integers(0, 200))
def test_a_small_memory_forgets_but_never_confuses(batches, bound):
    memory, encoded = repeats.CaptionMemory(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repeats, "_REMEMBERED_BYTES", bound)
        for numbers in batches:
            captions = [bytes([number]) for number in numbers]
            if rows := memory.new_rows(captions):
                encoded += [numbers[row] for row in rows]
                memory.add([captions[row] for row in rows], {"number": torch.tensor(encoded[-len(rows) :])})
            assert repeats.gathered(memory.recall(captions))["number"].tolist() == numbers
        remembered = 13 - len(memory.new_rows([bytes([number]) for number in range(13)]))
    assert 9 * remembered <= max(bound, 9 * 6)  # one byte for the caption, and eight for its result
    assert bound < 9 * 13 or len(encoded) == len(set(encoded))
