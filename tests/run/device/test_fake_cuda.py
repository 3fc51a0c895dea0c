"""The CUDA path on fake tensors. They hold no values, and raise if devices are mixed or a value is read."""

import contextlib
import dataclasses
from collections import deque
from types import SimpleNamespace
from unittest import mock

import kit
import models
import numpy as np
import pipelines
import pytest
import rehearsal
import torch
import wan_models
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode

from wdsprep.dataset.codecs.state_types import stored_shape
from wdsprep.deriving.recipe import resolve_recipe
from wdsprep.encoders.base import Rows
from wdsprep.encoders.length_groups import LengthGroup
from wdsprep.encoders.text.encoder import TextEncoder
from wdsprep.jobs.tally import Tally
from wdsprep.recipe.loading import load_recipe
from wdsprep.records import Batch, Begin, End
from wdsprep.run.coordination.messages import Placement
from wdsprep.run.device.chooser import Chooser
from wdsprep.run.device.engine import Engine
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.model import Model
from wdsprep.run.device.runner import Runner
from wdsprep.run.options import Options
from wdsprep.run.rank import Rank

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda.py runs these on the real device")
DEVICE = torch.device("cuda:3")
HARDWARE = Hardware(DEVICE, "fake", ["fp16", "bf16", "fp32"], 1, Placement(device="cuda:3", cores=1))


class Operators(TorchDispatchMode):
    """Notes every operator that makes the host wait for the device."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        name = operator.overloadpacket.__name__
        crosses = name in ("_to_copy", "to") and result.device != arguments[0].device
        blocks = crosses and not (options or {}).get("non_blocking") and not any(x is True for x in arguments[1:])
        if blocks or name in ("_local_scalar_dense", "is_nonzero", "item", "nonzero"):
            self.waits.append(name)
        return result


@pytest.fixture
def log(monkeypatch):
    """Stands in for CUDA's streams and events, and lists what the engine does with them."""
    log, to_host = [], Engine._to_host

    def event(blocking):
        number = sum(entry[0] == "queued" for entry in log)
        return SimpleNamespace(
            record=lambda: log.append(("queued", number)),
            query=lambda: False,
            synchronize=lambda: log.append(("waited", number)),
        )

    def arrived(self, tensor):
        assert tensor.device == DEVICE
        fake = to_host(self, tensor)
        with unset_fake_temporarily():
            return torch.ones(fake.shape, dtype=fake.dtype)

    def launch(kernel, grid, *arguments, **constants):
        assert {x.device for x in arguments if isinstance(x, torch.Tensor)} == {DEVICE}
        assert all(x.is_contiguous() for x in arguments if isinstance(x, torch.Tensor))

    def texts(rows):
        assert rows.device.type == "cpu"
        return ["a text"] * len(rows)

    def groups(self, lengths, device):
        assert (lengths.device.type, device) == ("cpu", DEVICE)
        return [LengthGroup(slice(0, 1), 2), LengthGroup(slice(1, 3), 4)]

    monkeypatch.setattr("wdsprep.encoders.texts.unpack", texts)
    monkeypatch.setattr(TextEncoder, "_groups", groups)
    for name, stand_in in (("Stream", mock.Mock), ("current_stream", mock.Mock()), ("Event", event)):
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    monkeypatch.setattr(FakeTensor, "record_stream", lambda self, stream: None, raising=False)
    monkeypatch.setattr(Engine, "_to_host", arrived)
    monkeypatch.setattr("wdsprep.encoders.vae.gpu.operations.launch", launch)
    return log


@contextlib.contextmanager
def engine_for(encoder, form="library", precision="fp16"):
    (form,) = (x for x in encoder.forms if x.name == form)
    with mock.patch.object(torch.nn.Module, "to", keeping_to_the_cpu(moved := [])):
        model = Model(encoder, form, precision, HARDWARE, 4, print)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in (part for whole in moved for part in whole.modules()):  # only what the form itself moved
            for tensors in (module._parameters, module._buffers):
                for name, x in tensors.items():
                    if x is not None:
                        tensors[name] = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=DEVICE)
        runner = Runner(Chooser(encoder, HARDWARE, Options(), 4, None, print), print)
        runner._use(model)
        yield Engine([runner], HARDWARE)


def keeping_to_the_cpu(moved):
    to = torch.nn.Module.to
    return lambda module, *x, **options: moved.append(module) or module if DEVICE in x else to(module, *x, **options)


def batch_for(encoder, unit=0):
    images = [np.array(kit.picture(seed, (32, 32))) for seed in range(3)]
    rows = Rows((32, 32), ["a cat", "", "two dogs on a beach"], [(0, unit, n) for n in range(3)], images, "abc")
    rows = dataclasses.replace(rows, pictures={"image": list(map(encoder.from_whole_picture, images))})
    tensors = encoder.prepare(rows).tensors | {"pixels": np.stack(images)}
    return Batch(unit, (32, 32), list("abc"), {}, tensors, [], {}, 0)


def bound(kind, path):
    if kind in models.EVERY_KIND:
        fields = models.fields_for(kind, path)
    else:
        fields = {"vae": str(models.save(path, wan_models.build(kind, 4))), "image.size": 32, "image.flip": True}
    (encoder,) = load_recipe(None, fields.items()).bind()
    encoder.examine(torch.device("cpu"))
    return encoder


FAST_FORMS = [(kind, "triton") for kind in ("kl", "flux2", "qwen-image", "wan", "wan 2.2", "qwen-image 2.1")]
FAST_FORMS += [("qwen-image", "2d"), ("wan", "2d")]


@pytest.mark.parametrize(("kind", "form"), [*((kind, "library") for kind in models.EVERY_KIND), *FAST_FORMS])
def test_each_encoder_is_launched_on_its_device_with_no_wait(tmp_path, log, kind, form):
    encoder = bound(kind, tmp_path / "model")
    batch = batch_for(encoder)
    with engine_for(encoder, form) as engine, Operators() as operators:
        flight = engine.launch(batch)
    assert (operators.waits, log) == ([], [("queued", 0)])
    arrays = engine.land(flight).arrays()
    computed = [column for column in encoder.columns() if column.role not in ("tokens", "mask")]
    assert arrays.keys() == {column.name for column in computed} != set()
    for column in computed:
        assert len(arrays[column.name]) == 3
        for row in arrays[column.name]:
            assert all(side in (None, own) for side, own in zip(stored_shape(column), row.shape, strict=True))


ON_CLIPS = [(model, "library") for model in ("Wan I2V", "HunyuanVideo 1.5 I2V", "LTX", "LTX Condition")]
ON_CLIPS += [("CogVideoX 1.5 I2V", "library"), ("Wan I2V", "triton"), ("Wan 2.2 5B", "triton")]


@pytest.mark.parametrize(("model", "form"), ON_CLIPS)
@pytest.mark.slow
def test_clips_and_first_frames_are_launched_on_their_device_with_no_wait(tmp_path, log, model, form):
    fields = {"model": pipelines.saved(tmp_path / "model", model), "prompt": "none", "vae.latent": "sample"}
    fields |= {"image.size": 32, "image.buckets": False, "image.flip": True, "video.frames": 17}
    clips = np.zeros((2, 17, 32, 32, 3), np.uint8)
    for encoder in resolve_recipe(None, fields.items()).bind():
        pixels, own_form = (clips, form) if encoder.takes_clips else (clips[:, 0], "library")
        rows = Rows((32, 32), ["", ""], [(0, 0), (0, 1)], pixels, "ab", frames=17 if encoder.takes_clips else 1)
        tensors = encoder.prepare(rows).tensors | {encoder.view.tensor: pixels}
        with engine_for(encoder, own_form) as engine, Operators() as operators:
            flight = engine.launch(Batch(0, (32, 32, 17), list("ab"), {}, tensors, [], {}, 0))
        assert operators.waits == [], encoder.name
        assert engine.land(flight).arrays().keys() == {encoder.name, f"{encoder.name}_flip"}


def test_the_fakes_notice_a_tensor_that_was_left_on_the_cpu(tmp_path, log):
    encoder = bound("kl", tmp_path / "model")
    batch, stray = batch_for(encoder), torch.zeros(4, 1, 1)
    with engine_for(encoder) as engine:
        engine.runners[0].model.net.shift = stray
        with pytest.raises(RuntimeError, match="device"):
            engine.launch(batch)


def test_the_loop_waits_once_a_batch_and_only_when_the_next_is_queued(tmp_path, log):
    encoder = bound("kl", tmp_path / "model")
    sent = [
        Begin(0),
        batch_for(encoder),
        None,
        Begin(1),
        batch_for(encoder),
        End(0),
        None,
        batch_for(encoder, 1),
        End(1),
    ]

    class Dispatcher:
        events, release = deque(sent), mock.Mock()
        is_over = property(lambda self: not self.events)

        def next_event(self, prefer):
            return self.events.popleft()

    def land(engine, flight, real=Engine.land):
        with unset_fake_temporarily():
            return real(engine, flight)

    writer = mock.Mock()
    with engine_for(encoder, "triton") as engine, mock.patch.object(Engine, "land", land):
        Rank(mock.Mock(**{"models.engine": engine}), None, Tally())._loop(Dispatcher(), writer, lambda: False)
    assert log == [("queued", 0), ("queued", 1), ("waited", 0), ("queued", 2), ("waited", 1), ("waited", 2)]
    written = [call.args[0] for call in writer.put.call_args_list]
    assert [(type(x), x.unit) for x in written] == [(type(x), x.unit) for x in sent if x]


@pytest.mark.parametrize("kind", [kind for kind in models.EVERY_KIND if "text" in kind])
@torch.inference_mode()
def test_text_encoders_read_no_value_on_a_gpu_and_give_the_same_states(tmp_path, monkeypatch, kind):
    """On real tensors, since transformers reads none of a fake one."""
    encoder = bound(kind, tmp_path / "model")
    net = encoder.load(torch.device("cpu"), torch.float32)
    tensors = {name: torch.as_tensor(x) for name, x in batch_for(encoder).tensors.items()}
    with Operators() as usual:
        expected = encoder.encode(net, tensors)
    rehearsal.take_the_gpus_path(monkeypatch)
    with Operators() as operators:
        outputs = encoder.encode(net, tensors)
    assert operators.waits == []
    assert usual.waits or kind not in ("masked clip text", "t5 text", "qwen3 text", "unmasked qwen3 text")
    assert max(kit.distance(outputs[name], expected[name]) for name in expected) < 1e-5
