"""Captions of similar length are computed together, and each sample still gets its own states."""

import kit
import models
import pytest

from wdsprep.encoders.text.towers import TransformersTower

CAPTIONS = ["a cat", "a fox in the snow " * 9, "", "a hen in the barn " * 10, "a dog"]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [("t5 text", {}), ("qwen3 text", {"text.t.padding": "trim"}), ("clip text", {"text.t.outputs": "pooled"})],
)
def test_short_captions_are_not_padded_to_a_long_one(tmp_path, encode, monkeypatch, kind, fields):
    files = {f"{n}.jpg": kit.jpeg(n) for n in range(5)} | {f"{n}.txt": x for n, x in enumerate(CAPTIONS)}
    source, calls, run = kit.write_files(tmp_path / "in", files), [], TransformersTower.run
    fields = models.fields_for(kind, tmp_path / "model") | {"text.t.max_length": 77, "text.t.store": "float32"} | fields
    alone = kit.samples(encode(source, fields, recipe=None, batch_size=1))
    monkeypatch.setattr(TransformersTower, "run", lambda *given: calls.append(given[2].shape) or run(*given))
    together = kit.samples(encode(source, fields, recipe=None))

    (short_rows, short_tokens), (long_rows, long_tokens) = calls[-2:]
    assert (short_rows, long_rows) == (3, 2)
    assert short_tokens < 10 < 50 < long_tokens
    for ours, exact in zip(together, alone, strict=True):
        (name,) = exact.keys() & {"t_hidden", "t_pooled"}
        assert kit.distance(ours[name], exact[name]) < 1e-5
