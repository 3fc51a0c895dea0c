import kit
import pytest

from wdsprep.encoders.vae.encoder import VaeEncoder
from wdsprep.run.device import hardware


@pytest.fixture
def source(tmp_path):
    return kit.write_tars(tmp_path / "in", 2, 9)


@pytest.fixture
def tamper(monkeypatch):
    """Takes `change(net, pixels, latents)`, which returns the latents that the VAE seems to have made."""
    original = VaeEncoder.encode

    def apply(change):
        def encode(self, net, tensors):
            return {"latent": change(net, tensors["pixels"], original(self, net, tensors)["latent"])}

        monkeypatch.setattr(VaeEncoder, "encode", encode)

    return apply


@pytest.fixture
def like_a_gpu(monkeypatch):
    """The CPU takes a GPU's path: whole batches in each call and in the check, and fp16 before bf16."""
    monkeypatch.setattr(hardware.Hardware, "is_cpu", False)
    monkeypatch.setattr(hardware, "_fast_precisions", lambda device: ["fp16", "bf16"])
