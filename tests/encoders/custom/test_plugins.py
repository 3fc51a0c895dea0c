"""Users' own encoders, VAEs and filters. The first tests run the very examples of docs/plugins.md."""

import re
import runpy
import shlex
import subprocess
import sys
import textwrap

import kit
import numpy as np
import pytest
import torch
from PIL import Image

import wdsprep
from wdsprep import UsageError

PAGE = (kit.ROOT / "docs/plugins.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def manual(tmp_path, monkeypatch):
    """A working directory with the manual's files, and photos of which its filter keeps the numbers 0 to 9."""
    monkeypatch.chdir(tmp_path)
    kit.write(tmp_path / "my_models.py", "\n\n".join(blocks("python")))
    kit.write(tmp_path / "mine.yaml", blocks("yaml")[0])
    kit.write_tars(tmp_path / "photos", 2, 5)
    dropped = {"grey.jpg": kit.saved(kit.picture(0).convert("L")), "tiny.jpg": kit.jpeg(0, (16, 16))}
    kit.write_tar(tmp_path / "photos/more.tar", dropped | {"art.jpg": kit.jpeg(0), "art.txt": "some clip art"})
    return tmp_path


def called_directly(folder, name, **options):
    make = runpy.run_path(str(folder / "my_models.py"))[name]
    torch.manual_seed(0)
    return make(**options)


def test_the_manuals_commands_run(manual, cli):
    for command in blocks("sh")[0].splitlines():
        cli(*shlex.split(command)[1:])
    assert kit.captions(manual / "latents") == kit.numbered(range(10))
    assert {(skip["key"], skip["reason"]) for skip in kit.skips("latents")} == {
        (key, "filtered") for key in ("grey", "tiny", "art")
    }
    assert Image.open("sheet.png").width > 500


@torch.no_grad()
@pytest.mark.slow
def test_two_ranks_match_the_same_modules_called_directly(manual):
    changes = "image.keep=true", "image.flip=true", "vae.store=float32", "custom.codes.store=float32"
    flags = ["--recipe", "mine.yaml", "--device", "cpu", "--precision", "fp32", *(f"--set={x}" for x in changes)]
    assert "on 2 x cpu" in kit.finish(kit.start("photos", "--out", "out", *flags, launcher=kit.ranks(2)))
    tokenizer, vae = called_directly(manual, "make_tokenizer", codebook=512), called_directly(manual, "make_vae")
    assert kit.captions("out") == kit.numbered(range(10))
    for sample in kit.samples("out"):
        assert sample["letters"].tolist() == [1, 0, 1, 1, 0]
        for flip, (suffix, pixels) in enumerate([("", sample["png"]), ("_flip", sample["png"][:, ::-1])]):
            expected = tokenizer((kit.signed(pixels) + 1) / 2)
            np.testing.assert_array_equal(sample[f"codes_ids{suffix}"], expected["ids"][0].numpy(), strict=True)
            assert kit.distance(sample[f"codes_confidence{suffix}"], expected["confidence"][0]) < 1e-5
            mean, deviation = (x[0].numpy() for x in vae.encode(kit.signed(pixels)))
            seed = [0, int(sample["key"][:12], 16), int(sample["key"][12:], 16), flip]
            noise = np.random.default_rng(seed).standard_normal(mean.shape, "f4")
            assert kit.distance(sample[f"latent{suffix}"], mean + deviation * noise) < 1e-5
    decoded = wdsprep.decode_latents(sample["latent"], "out", trust_remote_code=True)
    assert kit.psnr(decoded, ((vae.decode(torch.tensor(sample["latent"])) + 1) * 127.5).clamp(0, 255)) > 50


def test_the_loader_flips_their_columns_and_drops_their_captions(manual, encode):
    out = encode("photos", {"image.flip": True}, recipe="mine.yaml")
    stored = {sample["key"]: sample for sample in kit.samples(out)}
    (batch,) = wdsprep.Loader(out, 10, flip=True, caption_dropout=0.5)
    assert 0 < batch["flipped"].sum() < 10 and 0 < batch["dropped"].sum() < 10
    assert (batch["codes_ids"].dtype, "codes_ids_flip" in batch) == (torch.int64, False)
    for at, key in enumerate(batch["key"]):
        np.testing.assert_array_equal(batch["codes_ids"][at], stored[key]["codes_ids" + "_flip" * batch["flipped"][at]])
        assert batch["letters"][at].sum() == (0 if batch["dropped"][at] else 3)


@pytest.mark.parametrize("finished", [False, True])
def test_a_resume_gives_the_same_bytes_but_is_refused_after_an_edit(manual, encode, finished):
    out, code = encode("photos", recipe="mine.yaml", part=None if finished else (0, 2)), manual / "my_models.py"
    original = code.read_text()
    kit.write(code, original + "# a remark\n")
    with pytest.raises(UsageError, match="my_models.py:.* has been edited.*Restore the file"):
        encode("photos", recipe="mine.yaml", out=out)
    kit.write(code, original)
    assert kit.digests(encode("photos", recipe="mine.yaml", out=out)) == kit.digests(
        encode("photos", recipe="mine.yaml")
    )


def test_a_recipe_finds_the_file_beside_it_from_another_folder(manual, encode, monkeypatch):
    monkeypatch.chdir(manual / "photos")
    assert len(kit.samples(encode(".", recipe=manual / "mine.yaml"))) == 10


@pytest.mark.slow
def test_a_dataset_never_makes_wdsprep_import_its_code(manual, encode):
    trap = f"\nimport os\nif os.path.exists({str(manual / 'armed')!r}):\n    open({str(manual / 'ran')!r}, 'w')\n"
    kit.write(manual / "own/__init__.py", trap)
    kit.write(manual / "own/models.py", (manual / "my_models.py").read_text() + trap)
    kit.write(manual / "mine.yaml", blocks("yaml")[0].replace("my_models.py", "own.models"))
    kit.finish(kit.start("photos", "--out", "old", "--recipe", "mine.yaml"))
    kit.write(manual / "armed", "")
    kit.write(manual / "new.csv", "key,text\n00003,aaa\n")
    script = """
        import os, wdsprep
        from wdsprep.commands import run
        join = "encode old --out new --join new.csv --join-on key --join-caption text"
        for line in ("inspect old", "verify old", "encode old --out copy", "encode old --out less --set custom=none"):
            assert run(line.split()) == 0, line
        again = "encode old --out x --set custom.letters.store=float32"
        for line in ("verify old --deep", "preview old --out a.png", join, again):
            assert run(line.split()) == 2, line
        assert len(list(wdsprep.Loader("copy", 2, columns=["codes_ids", "letters"]))) == 5
        assert not os.path.exists("ran")
        assert run([*join.split(), "--set", "custom.letters.use=own.models:LetterCounts"]) == 0
        assert os.path.exists("ran")
    """
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--set custom.letters.use=own.models:LetterCounts" in result.stderr
    (sample,) = kit.samples("new")
    assert sample["letters"].tolist() == [3, 0, 0, 0, 0]
    np.testing.assert_array_equal(sample["codes_ids"], kit.samples("old")[3]["codes_ids"])


@pytest.fixture
def own(tmp_path, encode):
    """Encodes two tars of five with a module whose forward, or whose encode, is this one line: line 7 of its file."""

    def run(line, fields=None, section="custom.c", rest="", source=None, **options):
        code = "import torch\n\nclass Own(torch.nn.Conv2d):\n"
        code += "    def __init__(self):\n        super().__init__(3, 4, 8, 8)\n"
        code += f"    def forward(self, x):\n        {line}\n    encode = forward\n"
        code += f"    conv = torch.nn.Conv2d.forward\n{rest}"
        use = {"vae": "none", f"{section}.use": f"{kit.write(tmp_path / 'own.py', code)}:Own"}
        return encode(source or kit.write_tars(tmp_path / "in", 2, 5), use | (fields or {}), **options)

    return run


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("return x.mean((0, 2, 3))", r"line 6\) for .*shape \[3\] as c.*batch of 2"),
        ("return x.numpy()", "returns a ndarray"),
        ("return {'Bad key': x}", "Bad key.*lower-case"),
        ("return torch.randn_like(x)", "drawn at random"),
        ("return x[:2]", r"line 6\) for the sample 00000 of .*000.tar.*batch of 3"),
        ("return x[:, : len(x)]", r"at first each sample's was float16 \[2, 32, 32\]"),
        ("return x.nonsense", "own.py, line 7: AttributeError"),
        ("return (", "own.py, line 7: SyntaxError"),
        ("return x / 0", "not finite even in fp32"),
    ],
)
def test_a_broken_contract_names_the_plug_in_and_the_line(tmp_path, own, line, message):
    with pytest.raises(UsageError, match=message) as error:
        own(line, out=tmp_path / "out", batch_size=3)
    assert "own.py:Own" in str(error.value)
    assert kit.digests(tmp_path / "out") == {}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"custom.c.use": "nowhere.py:Own"}, "there is no file .*nowhere.py"),
        ({"custom.c.use": "no_such_module:Own"}, "install no_such_module"),
        ({"custom.c.use": "own.py"}, "FILE.py:NAME"),
        ({"custom.c.use": "own.py:Owm"}, "defines Own, number"),
        ({"custom.c.use": "own.py:number"}, r"line 10\) returns a int"),
        ({"custom.c.options.width": 3}, "options {'width': 3}.*unexpected keyword"),
        ({"custom.txt.use": "own.py:Own"}, "column txt of txt has a name that wdsprep itself uses"),
        ({"custom.c_flip.use": "own.py:Own", "image.flip": True}, "column c_flip of c_flip has a name that c uses"),
        ({"filter.use": "own.py:missing"}, "defines Own, number"),
    ],
)
def test_a_wrong_name_is_an_error_at_the_start(tmp_path, own, monkeypatch, fields, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        own("return self.conv(x)", fields, rest="def number():\n    return 3\n", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("culprit", ["encoder", "filter", "filter that returns nothing"])
def test_a_fault_on_one_late_sample_names_it_and_loses_no_finished_unit(tmp_path, cli, culprit):
    source = kit.write_tars(tmp_path / "in", 1, 4)
    kit.write_tar(source / "001.tar", kit.pairs([4, 5]) | {"00005.txt": "bad"})
    code = """
        import torch
        class Own(torch.nn.Module):
            def forward(self, captions):
                return torch.tensor([1 / ("bad" not in caption) for caption in captions])
        def raises(sample):
            return 1 / ("bad" not in sample.caption)
        def forgets(sample):
            if "bad" not in sample.caption:
                return True
    """
    file = kit.write(tmp_path / "own.py", textwrap.dedent(code))
    changes, line = {
        "encoder": ([f"custom.c.use={file}:Own", "custom.c.input=text"], 5),
        "filter": ([f"filter.use={file}:raises"], 7),
        "filter that returns nothing": ([f"filter.use={file}:forgets"], 8),
    }[culprit]
    flags = ["--vae", "none", "--workers", 1, "--accept-damaged", *(f"--set={change}" for change in changes)]
    error = cli("encode", source, "--out", tmp_path / "out", *flags, status=2).err.splitlines()[-1]
    assert f"own.py, line {line}" in error
    assert f"the sample 00005 of {source}/001.tar" in error
    assert "00004" not in error
    assert kit.captions(tmp_path / "out") == kit.numbered(range(4))


def test_shapes_follow_the_buckets_and_one_number_is_a_column_too(tmp_path, own, cli):
    source = kit.write_tar(tmp_path / "a.tar", {"a.jpg": kit.jpeg(0, (64, 32)), "b.jpg": kit.jpeg(1, (32, 32))})
    line = "return {'range': self.conv(x).flatten(2), 'score': x.mean((1, 2, 3)), 'dark': x.mean((1, 2, 3)) < 0.1}"
    out = own(line, {"image.buckets": ["32x16", "16x32", "32x32"]}, source=source)
    columns = kit.manifest(out)["columns"]
    assert [(columns[f"c_{x}"]["dtype"], columns[f"c_{x}"]["shape"]) for x in ("range", "score", "dark")] == [
        ("float16", [4, None]),
        ("float16", []),
        ("bool", []),
    ]
    assert [sample["c_range"].shape for sample in wdsprep.Dataset(out)] == [(4, 8), (4, 16)]
    assert next(iter(wdsprep.Loader(out, 1)))["c_score"].shape == (1,)
    cli("verify", out, "--deep", "--trust-remote-code")


@pytest.mark.parametrize(
    ("line", "precision"),
    [
        ("return self.conv(x)", "bf16"),
        ("return self.conv(x) * (2 if torch.is_autocast_enabled('cpu') else 1)", "fp32"),
        ("return self.conv(x).argmax(1)", "fp32"),
    ],
)
def test_half_precision_is_checked_and_never_chosen_for_integers(own, monkeypatch, line, precision):
    monkeypatch.setattr("wdsprep.run.device.hardware.cpu_has_bf16", lambda: True)
    out = own(line, precision="auto")
    assert kit.manifest(out)["runtimes"][0]["precisions"] == {"c": precision}
    assert kit.distance(kit.stack(out, "c"), kit.stack(own(line), "c")) < 0.02


def test_out_of_memory_halves_their_batch(own, capfd):
    rest = (
        "def scarce(x):\n    if len(x) > 2:\n        raise torch.OutOfMemoryError('CUDA out of memory')\n    return x\n"
    )
    expected = kit.stack(own("return self.conv(x)"), "c")
    assert kit.distance(kit.stack(own("return self.conv(scarce(x))", rest=rest), "c"), expected) < 1e-3
    assert "c goes on in batches of 2" in capfd.readouterr().err


def test_weights_that_change_are_refused(tmp_path, own):
    weight = kit.write(tmp_path / "weight", "1")
    rest = """
def make(options):
    module = Own()
    module.bias.data += float(open(options["model"]).read())
    return module
"""
    fields = {"custom.c.use": f"{tmp_path}/own.py:make", "custom.c.options.model": str(weight)}
    source = kit.write_tars(tmp_path / "in", 2, 2)
    out = own("return self.conv(x)", fields, rest=rest, source=source, part=(0, 2))
    kit.write(weight, "2")
    with pytest.raises(UsageError, match="another model.*weights:"):
        own("return self.conv(x)", fields, rest=rest, source=source, out=out)


class TestVae:
    def test_plain_latents_in_the_unit_range_as_uint8(self, own, cli, tmp_path):
        fields = {"vae.input_range": "unit", "vae.store": "uint8", "image.keep": True}
        out = own("return torch.nn.functional.avg_pool2d(x, 4)", fields, "vae")
        assert kit.manifest(out)["columns"]["latent"]["content"] == "mean"
        for sample in wdsprep.Dataset(out):
            assert (
                kit.distance(sample["latent"], sample["png"].reshape(3, 8, 4, 8, 4).float().mean((2, 4)) / 255) < 0.01
            )
        assert "no `decode`" in cli("preview", out, "--out", tmp_path / "a.png", "--trust-remote-code", status=2).err

    def test_moments_can_be_drawn_from(self, own):
        out = own("return self.conv(x), 0 * self.conv(x)", {"vae.latent": "moments"}, "vae")
        (batch,) = wdsprep.Loader(out, 10, shuffle=False, draw=True)
        np.testing.assert_array_equal(batch["latent"], kit.stack(out)[:, :4])

    @pytest.mark.parametrize(
        ("line", "options", "message"),
        [
            ("return self.conv(x).flatten(2)", {}, r"line 6\).*\[B, C, h, w\]"),
            ("return x[:, :, ::2, ::4]", {}, "one whole factor"),
            ("return self.conv(x)", {"form": "triton"}, "does not serve a plug-in"),
        ],
    )
    def test_what_is_no_latent_is_refused(self, own, line, options, message):
        with pytest.raises(UsageError, match=message):
            own(line, section="vae", **options)
