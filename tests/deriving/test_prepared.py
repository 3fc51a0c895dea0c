import shutil

import kit
import models
import numpy as np
import pytest

import wdsprep


@pytest.fixture
def setting(tmp_path, encode, vae_path):
    """A dataset with a text encoder, whose images and VAE are gone; and what a direct run would give."""
    files = {
        n: x
        for i in range(9)
        for n, x in ((f"{i}.jpg", kit.jpeg(i, (20 + 20 * (i % 2), 40))), (f"{i}.txt", f"old {i}"), (f"{i}.cls", str(i)))
    }
    source, vae = kit.write_tar(tmp_path / "a.tar", files), shutil.copytree(vae_path, tmp_path / "vae")
    t5 = models.save(tmp_path / "t5", models.t5(), models.t5_tokenizer())
    fields = {"vae.model": vae, "vae.store": "uint8", "image.buckets": ["32x32", "16x32"], "image.keep": True}
    old = encode(source, fields | {"text.t": {"model": str(t5), "max_length": 12}}, batch_size=2)
    source.unlink()
    shutil.rmtree(vae)
    return old, t5


def assert_copied(new, old, *names):
    before = {sample["json"]["source_key"]: sample for sample in kit.samples(old)}
    for sample in kit.samples(new):
        for name in ("latent", "latent_range", "png", "cls", "json", *names):
            np.testing.assert_array_equal(sample[name], before[sample["json"]["source_key"]][name], strict=True)


def test_a_text_encoder_is_added_and_the_rest_copied(tmp_path, setting, cli):
    old, t5 = setting
    second = shutil.move(t5, tmp_path / "second")  # so the first cannot have run again
    cli(
        "encode",
        old,
        "--out",
        tmp_path / "new",
        "--text",
        f"u={second}",
        "--set",
        "text.u.max_length=12",
        "--device",
        "cpu",
        "--precision",
        "fp32",
    )
    new = tmp_path / "new"
    assert_copied(new, old, "txt", "t_hidden")
    assert kit.captions(new) == kit.captions(old)
    assert kit.distance(kit.stack(new, "u_hidden"), kit.stack(old, "t_hidden")) < 1e-3
    assert kit.manifest(new)["models"]["latent"] == kit.manifest(old)["models"]["latent"]
    assert kit.manifest(new)["latent_statistics"]["std"] == pytest.approx(kit.manifest(old)["latent_statistics"]["std"])
    assert {"t_hidden", "u_hidden"} <= wdsprep.Dataset(new).empty_caption().keys()
    cli("verify", new, "--deep")


def test_new_captions_make_new_text_columns(tmp_path, setting, cli):
    old, _ = setting
    first = kit.samples(old)[0]
    table = kit.write(tmp_path / "t.csv", f"key,text\n{first['key']},by its new key\n7,new 7\n")
    cli(
        "encode",
        old,
        "--out",
        tmp_path / "new",
        "--join",
        table,
        "--join-on",
        "key",
        "--join-caption",
        "text",
        "--precision",
        "fp32",
    )
    assert_copied(tmp_path / "new", old)
    assert kit.captions(tmp_path / "new") == ["by its new key", "new 7"]
    ids = models.t5_tokenizer()("new 7", return_tensors="pt").input_ids
    expected = models.t5()(ids).last_hidden_state[0].detach()
    assert kit.distance(kit.samples(tmp_path / "new")[1]["t_hidden"][: len(expected)], expected) < 1e-3


def test_what_needs_the_images_is_refused_and_damage_is_not_copied(tmp_path, setting, cli):
    old, _ = setting
    assert "--kind tar" in cli("encode", old, "--out", tmp_path / "new", "--size", 64, status=2).err
    shard = old / "shard-000000.tar"
    kit.write(shard, shard.read_bytes().replace(b"old 8", b"odd 8"))
    assert "wdsprep verify" in cli("encode", old, "--out", tmp_path / "new", "--accept-damaged", status=1).out
    assert kit.digests(tmp_path / "new") == {}


def test_a_manifest_is_no_consent_to_run_a_models_code(tmp_path, encode):
    t5 = models.save(tmp_path / "t5", models.t5(), models.t5_tokenizer())
    text = {"model": str(t5), "max_length": 8, "trust_remote_code": True}
    old = encode(kit.write_tars(tmp_path / "in", 1, 2), {"vae": "none", "text.t": text})
    changes = {"text.t.max_length": 12}
    with pytest.raises(wdsprep.UsageError, match="--set text.t.trust_remote_code=true"):
        wdsprep.prepare(old, tmp_path / "new", set=changes)
    assert wdsprep.prepare(old, tmp_path / "new", set=changes | {"text.t.trust_remote_code": True}).samples == 2
