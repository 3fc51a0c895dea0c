import kit
import pytest
import rehearsal

from wdsprep.encoders.vae.encoder import VaeEncoder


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
    """With the CPU's own forms, since Triton's interpreter is slow."""
    rehearsal.take_the_gpus_path(monkeypatch, forms_of="cpu")
