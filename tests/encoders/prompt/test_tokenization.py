"""A pipeline's tokens, in runs that were begun with and without the repairs. `make test-truth` checks their values."""

import kit
import pipelines
import pytest
from truth import published_form

import wdsprep
from wdsprep import UsageError

CAPTION = "It’s a “red” 猫"


@pytest.mark.parametrize(("family", "mark"), [("SD 1.5", "ftfy"), ("Wan", "umt5"), ("FLUX.2", "left")])
@pytest.mark.slow
def test_a_run_keeps_the_tokens_that_it_began_with(tmp_path, encode, monkeypatch, family, mark):
    published_form.restate_pipeline(folder := pipelines.saved(tmp_path / "pipeline", family), family)
    tars = [kit.write_tar(tmp_path / f"{n}.tar", {f"{n}.jpg": kit.jpeg(n), f"{n}.txt": CAPTION}) for n in range(2)]
    fields = {"model": folder, "vae": "none", "image.size": 64}

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("wdsprep.encoders.prompt.encoder.choose_repairs", lambda *_: frozenset())
        wdsprep.prepare(tars, tmp_path / "earlier", set=fields, part=(0, 2), device="cpu", precision="fp32", quiet=True)
    earlier = encode(tars, fields, out=tmp_path / "earlier", recipe=None)
    trained = encode(tars, fields, recipe=None)
    library = encode(tars, fields | {"prompt.tokenization": "library"}, recipe=None)

    revisions = [kit.manifest(out)["models"]["prompt"]["revision"] for out in (earlier, library, trained)]
    assert revisions[0] == revisions[1] != revisions[2]
    assert revisions[2].endswith(f"+tokens:{mark}")
    assert kit.distance(kit.stack(earlier, "prompt_hidden"), kit.stack(library, "prompt_hidden")) < 1e-3
    assert kit.distance(kit.stack(earlier, "prompt_hidden"), kit.stack(trained, "prompt_hidden")) > 1e-2
    mended = encode(earlier, {"prompt.tokenization": "trained"}, recipe=None)
    assert kit.distance(kit.stack(mended, "prompt_hidden"), kit.stack(trained, "prompt_hidden")) < 1e-3
    with pytest.raises(UsageError, match="cannot be mixed"):
        wdsprep.Loader({earlier: 1, trained: 1}, 1)
