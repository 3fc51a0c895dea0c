"""Which tokens a text encoder gets, and that datasets with different ones are kept apart."""

import kit
import models
import numpy as np
import open_clip
import pytest
import tokenizers

import wdsprep
from wdsprep import UsageError

DIRTY = ["It’s a “red” fox", "Fish &amp; chips, cafÃ©", "ﬁne ＷＩＤＥ ΟΔΟΣ", "你好！", "a cat"]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """One tokenizer, as a pipeline's and by itself. Its padding is "!", as that of SDXL's second CLIP is."""
    root = tmp_path_factory.mktemp("clips")
    for folder in ("pipeline/tokenizer", "alone"):
        models.save(root / folder, models.clip_tokenizer("!"))
    return root


def source(path, captions):
    files = {f"{path.stem}{n}.txt": caption for n, caption in enumerate(captions)}
    files |= {f"{path.stem}{n}.jpg": kit.jpeg(n) for n in range(len(captions))}
    return kit.write_tar(path, dict(sorted(files.items())))


def fields(model, **more):
    return {"vae": "none", "text.t": {"model": str(model), "outputs": "tokens", "padding": "trim"} | more}


def stored(out):
    return [sample["t_tokens"].tolist() for sample in kit.samples(out)]


def cleaned(captions):
    return [np.trim_zeros(row).tolist() for row in open_clip.tokenize(captions).numpy()]


def uncleaned(captions):
    return models.clip_tokenizer("!")(captions).input_ids


@pytest.mark.parametrize(
    ("folder", "tokenization", "expected"),
    [
        ("pipeline", None, cleaned),
        ("pipeline", "library", uncleaned),
        ("alone", None, uncleaned),
        ("alone", "trained", cleaned),
    ],
)
def test_clips_captions_are_cleaned_as_in_training(tmp_path, encode, clips, folder, tokenization, expected):
    out = encode(source(tmp_path / "a.tar", DIRTY), fields(clips / folder, tokenization=tokenization))
    assert stored(out) == expected(DIRTY)
    assert kit.manifest(out)["models"]["t"]["revision"].endswith("+tokens:ftfy") == (expected is cleaned)


def test_umt5_keeps_the_rules_of_its_file_and_t5_needs_no_repair(tmp_path, encode):
    captions = ["a 猫 cat", "a  cat\nb"]
    tar, folder = source(tmp_path / "a.tar", captions), tmp_path / "umt5"
    models.save(folder, models.umt5_tokenizer(models.t5_tokenizer()))
    published = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert stored(encode(tar, fields(folder))) == [published.encode(caption).ids for caption in captions]
    out = encode(tar, fields(models.save(tmp_path / "t5", models.t5_tokenizer())))
    assert "tokens" not in kit.manifest(out)["models"]["t"]["revision"]


@pytest.fixture
def begun_without_repairs(tmp_path, encode, clips, monkeypatch):
    """Half of a job, as the releases that knew no repairs left it."""
    tars = [source(tmp_path / name, DIRTY) for name in ("a.tar", "b.tar")]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("wdsprep.encoders.text.towers.choose_repairs", lambda *_: frozenset())
        options = {"device": "cpu", "threads": 1, "quiet": True, "set": fields(clips / "pipeline")}
        wdsprep.prepare(tars, tmp_path / "earlier", part=(0, 2), **options)
    return lambda: wdsprep.prepare(tars, tmp_path / "earlier", **options)


@pytest.mark.slow
def test_a_run_keeps_the_tokens_that_it_began_with_and_joins_no_other(tmp_path, encode, clips, begun_without_repairs):
    assert begun_without_repairs().complete
    earlier = tmp_path / "earlier"
    assert stored(earlier) == uncleaned(DIRTY) * 2

    tar = source(tmp_path / "c.tar", DIRTY)
    trained = encode(tar, fields(clips / "pipeline"), recipe=None)
    with pytest.raises(UsageError, match="cannot be mixed.*t_tokens differs in its model's revision"):
        wdsprep.Loader({earlier: 1, trained: 1}, 1)
    with pytest.raises(UsageError, match="cannot be merged.*revision"):
        wdsprep.remix([earlier, trained], tmp_path / "refused", quiet=True)
    alike = encode(tar, fields(clips / "pipeline", tokenization="library"), recipe=None)
    assert wdsprep.remix([earlier, alike], tmp_path / "merged", quiet=True).samples == 3 * len(DIRTY)
