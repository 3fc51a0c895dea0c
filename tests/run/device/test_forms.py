"""Which form runs: the check, the race, the record, and what happens when a form cannot run."""

import json
import time

import kit
import models
import pytest
import torch

from wdsprep import UsageError
from wdsprep.encoders.forms import LIBRARY, Form
from wdsprep.encoders.prompt import forms as prompt_forms
from wdsprep.encoders.vae import forms
from wdsprep.encoders.vae.encoder import VaeEncoder
from wdsprep.run.device import race
from wdsprep.run.options import Options

MEAN = {"vae.latent": "mean", "vae.store": "float32"}


class Toy(Form):
    """The library's form under another name. `change` may spoil what it gives."""

    def __init__(self, name, change=lambda latents: latents):
        self.name, self.change, self.builds = name, change, 0

    def build(self, encoder, device, dtype):
        self.builds += 1
        net = encoder.load(device, dtype)
        net.register_forward_hook(lambda module, inputs, latents: self.change(latents))
        return net


@pytest.fixture
def offer(monkeypatch):
    """Sets the VAE's forms, how long each seems to take for a sample, and whether the job seems long."""

    def offer(*offered, long=False, **seconds):
        monkeypatch.setattr(VaeEncoder, "forms", offered)
        monkeypatch.setattr(race, "seconds_per_sample", lambda model, probe: seconds.get(model.form.name, 1))
        monkeypatch.setattr(race, "_WORTH_A_SLOW_TRY_SECONDS", 0 if long else 10**9)

    return offer


def forms_of(out):
    return sorted(runtime["forms"]["latent"] for runtime in kit.manifest(out)["runtimes"])


def fail(*_):
    raise RuntimeError("no such operator")


@pytest.mark.parametrize(("long", "rival", "winner"), [(True, 0.5, "b"), (True, 0.99, "a"), (False, 0.5, "a")])
def test_a_long_job_takes_a_later_form_if_it_is_clearly_faster(source, encode, offer, long, rival, winner):
    offer(Toy("a"), LIBRARY, last := Toy("b"), long=long, library=2, b=rival)
    assert forms_of(encode(source)) == [winner]
    assert last.builds == long


def test_the_race_goes_by_the_clock(source, encode, monkeypatch):
    monkeypatch.setattr(VaeEncoder, "forms", (Toy("sleepy", lambda z: time.sleep(1) or z), LIBRARY))
    monkeypatch.setattr(race, "_WORTH_A_SLOW_TRY_SECONDS", 0)
    assert forms_of(encode(source)) == ["library"]


@pytest.mark.parametrize(("change", "message"), [(lambda z: z * 1.001, "0.10% away from fp32"), (fail, "failed")])
def test_a_fast_form_that_is_wrong_or_broken_is_not_used(source, encode, offer, capfd, change, message):
    expected = kit.digests(encode(source))
    offer(Toy("a", change), LIBRARY, long=True, a=0.1)
    assert kit.digests(encode(source)) == expected
    assert message in capfd.readouterr().err


def test_a_form_that_fails_after_its_check_gives_way_to_a_checked_one(source, encode, offer):
    expected, calls = kit.digests(encode(source)), iter([lambda z: z, fail])
    offer(Toy("a", lambda z: next(calls)(z)), Toy("wrong", lambda z: z * 2), LIBRARY)
    out = encode(source)
    assert (kit.digests(out), forms_of(out)) == (expected, ["library"])


def test_a_resumed_run_reuses_the_winner_and_races_no_more(source, encode, offer):
    offer(Toy("a"), LIBRARY, Toy("b"), long=True, b=0.5)
    out = encode(source, part=(0, 2), batch_size=5)
    offer(loser := Toy("a"), LIBRARY, Toy("b"), long=True, a=0.1)
    encode(source, out=out)
    assert (forms_of(out), loser.builds, kit.manifest(out)["runtimes"][0]["batch_size"]) == (["b"], 0, 5)


@pytest.mark.parametrize("first_run", ["was too short to try it", "could not build it"])
@pytest.mark.slow
def test_a_form_that_never_raced_gets_its_turn_in_a_later_run(source, encode, offer, first_run):
    offer(LIBRARY, Toy("b", fail), long=first_run == "could not build it")
    out = encode(source, {"limit": 10})
    offer(LIBRARY, Toy("b"), long=True, b=0.5)
    assert forms_of(encode(source, out=out)) == ["b", "library"]


def test_a_named_form_is_remembered(source, encode, offer):
    offer(Toy("a"), LIBRARY, long=True, a=0.1)
    out = encode(source, part=(0, 2), form="library")
    assert forms_of(encode(source, out=out)) == ["library"]


def test_the_flag_takes_the_name_of_every_form():
    for form in (*forms.FORMS, *prompt_forms.FORMS):
        assert Options(form=form.name).form == form.name


def test_a_form_of_the_text_encoders_leaves_the_vae_its_choice(source, encode, offer):
    offer(Toy("a"), LIBRARY)
    assert forms_of(encode(source, form="lean")) == ["a"]


def test_a_named_form_chooses_the_precision_that_it_is_made_for(source, encode, monkeypatch):
    monkeypatch.setattr("wdsprep.run.device.hardware._precisions", lambda device, asked: ["bf16", "fp32"])
    monkeypatch.setattr(forms.winograd, "MIN_CHANNELS", 1)
    assert kit.runtime(encode(source, form="winograd", precision="auto")) == ("winograd", "fp32")
    with pytest.raises(UsageError, match="it runs in fp32"):
        encode(source, form="winograd", precision="bf16")


@pytest.mark.parametrize(("variant", "expected"), [("compiled", "compiled"), ("", "a")])
def test_the_first_releases_record_is_understood(source, encode, offer, variant, expected):
    offer(Toy("a"), LIBRARY, Toy("compiled"))
    out = encode(source, part=(0, 2))
    record = {"batch_size": 5, "precisions": {"latent": "fp32"}, "variants": {"latent": variant}}
    (out / ".wdsprep/tuning/cpu-fp32.json").unlink()
    kit.write(out / ".wdsprep/tuning/cpu-fp32-compile-auto.json", json.dumps(record))
    runtimes = kit.manifest(encode(source, out=out))["runtimes"]
    assert [x["forms"]["latent"] for x in runtimes if x["batch_size"] == 5] == [expected]


@pytest.mark.parametrize(("change", "message"), [(lambda z: z * 1.2, "away from fp32"), (fail, "no such operator")])
def test_a_named_form_that_is_wrong_or_broken_is_an_error(tmp_path, source, encode, offer, change, message):
    offer(Toy("triton", change), LIBRARY)
    with pytest.raises(UsageError, match=f"{message}.*--form auto"):
        encode(source, out=tmp_path / "out", form="triton", precision="bf16")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("lack", "message"), [("Triton", "Triton is not installed"), ("compiler", "C compiler")])
def test_without_its_tools_triton_gives_way_or_is_an_error(source, encode, monkeypatch, capfd, lack, message):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(forms.Triton, "unsuited", lambda *_: None)  # as on a GPU
    monkeypatch.setattr(forms.Triton, "automatic_on", ("cpu",))
    if lack == "Triton":
        find = forms.importlib.util.find_spec
        monkeypatch.setattr("importlib.util.find_spec", lambda name, *x: None if name == "triton" else find(name, *x))
    else:
        monkeypatch.setenv("CC", "no-such-compiler")
    assert forms_of(encode(source)) == ["library"]
    assert message in capfd.readouterr().err
    with pytest.raises(UsageError, match=message):
        encode(source, form="triton")


def test_triton_says_what_it_does_not_serve(tmp_path, source, encode, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(UsageError, match="with SiLU"):
        encode(source, {"vae.model": models.save(tmp_path / "v", kit.small_vae(act_fn="relu"))}, form="triton")
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(UsageError, match="needs a CUDA device.*TRITON_INTERPRET=1"):
        encode(source, form="triton")


class TestCompiled:
    @pytest.fixture
    def graphs(self, monkeypatch, like_a_gpu):
        """torch's own tracing and guards, with a backend that only counts."""
        graphs, compile = [], torch.compile

        def backend(graph, inputs):
            graphs.append(graph)
            return graph.forward

        torch._dynamo.reset()
        monkeypatch.setattr(torch, "compile", lambda net, **options: compile(net, backend=backend, **options))
        # An input that the graph does not cover would run eagerly. Here it is an error, so that it shows.
        stance = torch.compiler.set_stance
        monkeypatch.setattr(torch.compiler, "set_stance", lambda name: stance(name.replace("eager_on", "fail_on")))
        return graphs

    @pytest.mark.parametrize("buckets", [None, ["32x32", "48x16", "16x48"]])
    @pytest.mark.slow
    def test_one_graph_serves_short_batches_flips_and_buckets(self, tmp_path, encode, graphs, buckets):
        sizes = [(40, 40)] * 5 + [(60, 20)] * 3 + [(20, 60)]
        source = kit.write_tar(tmp_path / "a.tar", {f"{n}.jpg": kit.jpeg(n, size) for n, size in enumerate(sizes)})
        fields = {"image.buckets": buckets, "image.flip": True, "vae.store": "float32"}
        ours, exact = (encode(source, fields, form=form, batch_size=4) for form in ("compiled", "library"))
        assert (len(graphs), forms_of(ours)) == (1, ["compiled"])
        for sample, expected in zip(kit.samples(ours), kit.samples(exact), strict=True):
            assert kit.distance(sample["latent_flip"], expected["latent_flip"]) < 1e-4

    @pytest.mark.slow
    def test_views_share_the_weights_and_each_has_its_graph(self, source, encode, graphs, monkeypatch):
        fields, loads, load = MEAN | {"views.hi.size": 64}, [], VaeEncoder.load_encoder_half
        exact = kit.stack(encode(source, fields, form="library", batch_size=4), "hi_latent")
        monkeypatch.setattr(VaeEncoder, "load_encoder_half", lambda *given: loads.append(1) or load(*given))
        assert kit.distance(kit.stack(encode(source, fields, form="compiled", batch_size=4), "hi_latent"), exact) < 1e-4
        assert (len(graphs), len(loads)) == (2, 3)  # once for each view's reference, and once for the job

    @pytest.mark.parametrize("from_call", [1, 2], ids=["in the check", "in the run"])
    @pytest.mark.slow
    def test_out_of_memory_halves_the_size_that_really_ran(self, source, encode, graphs, tamper, capfd, from_call):
        def scarce(net, pixels, z):
            sizes.extend([len(pixels)] * (type(net).__name__ == "CompiledNet"))
            if len(pixels) > 16 and len(sizes) >= from_call:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return z

        sizes, exact = [], kit.stack(encode(source, MEAN))
        tamper(scarce)
        out = encode(source, MEAN, form="compiled", batch_size=32)
        assert kit.distance(kit.stack(out), exact) < 1e-4
        assert sizes[:from_call] == [32] * from_call
        assert set(sizes[from_call:]) == {16}
        (record,) = (out / ".wdsprep/tuning").iterdir()
        assert json.loads(record.read_text())["choices"]["latent"]["call_size"] == 16

    def test_a_compiler_that_fails_is_an_error_for_the_named_form(self, source, encode, monkeypatch):
        compile = torch.compile
        monkeypatch.setattr(torch, "compile", lambda net, **options: compile(net, backend=fail, **options))
        with pytest.raises(UsageError, match="--form compiled failed"):
            encode(source, form="compiled")

    @pytest.mark.slow
    def test_inductor_itself_covers_every_bucket_with_its_one_graph(self, tmp_path, encode, like_a_gpu, monkeypatch):
        stance, sizes = torch.compiler.set_stance, [(40, 40)] * 5 + [(60, 20)] * 3 + [(20, 60)]
        monkeypatch.setattr(torch.compiler, "set_stance", lambda name: stance(name.replace("eager_on", "fail_on")))
        torch._dynamo.reset()
        source = kit.write_tar(tmp_path / "a.tar", {f"{n}.jpg": kit.jpeg(n, size) for n, size in enumerate(sizes)})
        fields = {"image.buckets": ["32x32", "48x16", "16x48"], "vae.store": "float32"}
        ours, exact = (encode(source, fields, form=form, batch_size=4) for form in ("compiled", "library"))
        for sample, expected in zip(kit.samples(ours), kit.samples(exact), strict=True):
            assert kit.distance(sample["latent"], expected["latent"]) < 1e-4
