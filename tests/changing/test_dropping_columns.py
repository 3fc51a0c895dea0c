"""`drop --column` leaves the dataset that `encode` would have made without that column."""

import in_place
import kit
import models
import pytest
from in_place import add

import wdsprep
from wdsprep import UsageError

MORE = {"views.hi.size": 64, "image.keep": True, "measure": True, "image.flip": True}


@pytest.fixture
def tars(tmp_path):
    return kit.write_tars(tmp_path / "tars", 2, 3)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return next(iter(models.encoder_fields("t5 text", tmp_path_factory.mktemp("t5")).values()))


def test_swapping_a_text_encoder(encode, tars, t5, cli):
    dataset = encode(tars)
    before = in_place.visible_files(dataset)
    add(dataset, {"text.old": t5})
    assert "no other file is rewritten" in cli("drop", dataset, "--column", "old", "--dry-run").out
    cli("drop", dataset, "--column", "old")
    assert in_place.visible_files(dataset) == before
    add(dataset, {"text.old": t5, "text.old.max_length": 8})
    in_place.assert_same(
        in_place.samples(dataset), kit.samples(encode(tars, {"text.old": t5, "text.old.max_length": 8}))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "without"),
    [
        (["hi"], {"views.hi": "none"}),
        (["hi_latent", "png"], {"views.hi": "none", "image.keep": False}),
        (["measures"], {"measure": False}),
        (["latent", "hi", "png"], {"views.hi": "none", "vae": "none", "image.keep": False}),
    ],
)
def test_a_column_in_the_shards_themselves(encode, tars, names, without, cli):
    dataset, expected = encode(tars, MORE), encode(tars, MORE | without)
    wdsprep.drop(dataset, column=names, quiet=True)
    assert kit.digests(dataset) == kit.digests(expected)
    ours, theirs = kit.manifest(dataset), kit.manifest(expected)
    assert all(ours[name] == theirs[name] for name in ("recipe", "columns", "models", "latent_statistics"))
    cli("verify", dataset)


def test_names_that_cannot_be_dropped(encode, tars, t5):
    dataset = encode(tars, MORE | {"text.t5": t5})
    before = kit.snapshot(dataset)
    refusals = {"nope": "has no column nope.*t5", "json": "every sample needs", "latent": "other columns need"}
    for name, message in (refusals | {"t5_hidden": "name t5$"}).items():
        with pytest.raises(UsageError, match=message):
            wdsprep.drop(dataset, column=["png", name])
    assert kit.snapshot(dataset) == before
