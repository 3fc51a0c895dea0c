import shutil

import kit
import pytest

from wdsprep import UsageError


@pytest.mark.parametrize(
    ("change", "message"),
    [({"seed": 1}, "seed: stored 0, now 1"), ({"image.size": 16}, r"stored \[32, 32\], now \[16, 16\]")],
)
def test_another_recipe_is_refused(tmp_path, encode, change, message):
    source = kit.write_tars(tmp_path / "in", 1, 2)
    out = encode(source)
    before = kit.digests(out)
    with pytest.raises(UsageError, match=f"{message}.*another --out"):
        encode(source, change, out)
    assert kit.digests(out) == before
    assert kit.manifest(out)["samples"] == 2


def test_a_default_that_a_later_release_changes_voids_no_receipt(tmp_path, encode, monkeypatch):
    from wdsprep.recipe import Recipe

    source = kit.write_tars(tmp_path / "in", 2, 1)
    times = kit.receipt_times(out := encode(source, {"vae": "none"}, part=(0, 2)))
    with monkeypatch.context() as patch:
        patch.setattr(Recipe.model_fields["seed"], "default", 7)
        Recipe.model_rebuild(force=True)
        try:
            with pytest.raises(UsageError, match="--set seed=0"):
                encode(source, {"vae": "none"}, out)
            encode(source, {"vae": "none", "seed": 0}, out)
        finally:
            patch.undo()
            Recipe.model_rebuild(force=True)
    assert times.items() < kit.receipt_times(out).items()


def test_other_weights_under_the_same_name_are_refused(tmp_path, encode):
    source, fields = kit.write_tars(tmp_path / "in", 2, 2), {"vae.model": tmp_path / "vae"}
    vae = kit.small_vae()
    vae.save_pretrained(tmp_path / "vae")
    out = encode(source, fields, part=(0, 2))
    vae.quant_conv.bias.data += 1
    vae.save_pretrained(tmp_path / "vae")
    with pytest.raises(UsageError, match='another model.*stored "sha256:.*now "sha256:'):
        encode(source, fields, out)


def test_a_changed_source_is_refused_only_once_it_is_finished(tmp_path, encode):
    source = kit.write_tars(tmp_path / "in", 2, 2)
    out = encode(source, part=(0, 2))
    kit.write_tar(source / "001.tar", kit.pairs([7]))
    assert kit.captions(encode(source, out=out)) == kit.numbered([0, 1, 7])
    kit.write_tar(source / "000.tar", kit.pairs([8, 9]))
    with pytest.raises(UsageError, match="000.tar: stored .* bytes.*now .* bytes"):
        encode(source, out=out)


def test_sources_can_be_appended_and_moved(tmp_path, encode):
    out = encode(kit.write_tars(tmp_path / "in", 2, 2))
    times = kit.receipt_times(out)
    extra = kit.write_tar(tmp_path / "a-first.tar", kit.pairs([9]))
    shutil.move(tmp_path / "in", tmp_path / "moved")
    for sources in (extra, [extra, tmp_path / "moved"]):
        assert kit.captions(encode(sources, out=out)) == kit.numbered([0, 1, 2, 3, 9])
        assert kit.manifest(out)["samples"] == 5
    assert times.items() < kit.receipt_times(out).items()


def test_a_planned_source_that_is_left_out_keeps_the_job_incomplete(tmp_path, encode):
    source = kit.write_tars(tmp_path / "in", 2, 2)
    out = encode(source, part=(0, 2))
    encode(source / "000.tar", out=out, complete=False)
    assert "not among this call's sources" in encode.result.failures[str(source / "001.tar")]


def test_parts_add_up_to_the_whole(tmp_path, encode):
    source, out = kit.write_tars(tmp_path / "in", 5, 2), tmp_path / "out"
    for part in (6, 2, 0, 5, 3, 1):
        encode(source, out=out, part=(part, 7))
        assert not (out / "manifest.json").exists()
    encode(source, out=out, part=(4, 7))
    assert kit.digests(out) == kit.digests(encode(source))
    assert kit.manifest(out)["samples"] == 10


def test_a_lost_shard_or_receipt_is_made_again(tmp_path, encode):
    source = kit.write_tars(tmp_path / "in", 3, 2)
    out = encode(source)
    expected = kit.digests(out)
    (out / "shard-000001.tar").unlink()
    kit.write(out / ".wdsprep/receipts/000002.json", "")
    encode(source / "000.tar", out=out, complete=False)
    assert (out / ".wdsprep/changing").exists()
    assert kit.digests(encode(source, out=out)) == expected
    assert not (out / ".wdsprep/changing").exists()
    (out / "shard-000000.tar").unlink()
    assert kit.digests(encode(source, out=out)) == expected


def test_a_renamed_folder_and_a_renewed_signature_are_not_new_data(tmp_path, site, encode):
    url = site.add("blob", kit.tar_bytes(kit.pairs([5])))
    out = encode([kit.write_files(tmp_path / "a", kit.pairs([0])), f"{url}?sig=1"])
    renamed = shutil.move(tmp_path / "a", tmp_path / "b")
    assert kit.captions(encode([renamed, f"{url}?sig=2"], out=out)) == kit.numbered([0, 5])


def test_the_same_pictures_with_other_captions_are_new_data_only_if_both_are_named(tmp_path, encode):
    x, y = (kit.write_tar(tmp_path / name / "0.tar", {"a.jpg": kit.jpeg(0), "a.txt": name}) for name in "xy")
    shutil.copystat(x, y)
    out = encode(x)
    with pytest.raises(UsageError, match="If these are two sources, name both"):
        encode(y, out=out)
    assert kit.captions(encode([x, y], out=out)) == ["x", "y"]


def test_a_changed_command_for_the_same_tar_is_not_silent(tmp_path, encode, capfd):
    source = kit.write_tars(tmp_path / "in", 1, 1)
    out = encode(f"pipe:T=1 cat {source}/000.tar")
    assert kit.captions(encode(f"pipe:T=2 cat {source}/000.tar", out=out)) == ["caption 0"]
    assert "command has changed" in capfd.readouterr().err


@pytest.mark.parametrize("blind_run", [0, 1])
def test_a_server_that_once_cannot_describe_a_file_blocks_nothing(site, encode, monkeypatch, tmp_path, blind_run):
    from wdsprep.errors import SourceError
    from wdsprep.storage.http import files as http

    def stat(url, real=http.stat):
        if run == blind_run and url.endswith("1.tar"):
            raise SourceError("no answer")
        return real(url)

    monkeypatch.setattr(http, "stat", stat)
    urls = [site.add(f"{n}.tar", kit.tar_bytes(kit.pairs([n]))) for n in range(2)]
    for run in range(3):
        assert kit.captions(encode(urls, out=tmp_path / "out")) == kit.numbered([0, 1]), run
