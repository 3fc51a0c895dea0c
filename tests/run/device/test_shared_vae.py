"""Views share one copy of the VAE."""

import kit
import numpy as np
import pytest

from wdsprep.encoders.vae.encoder import VaeEncoder

VIEWS = {"views.hi.size": 64, "views.low.size": 16, "vae.latent": "mean"}


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_all_views_run_on_the_same_weights(source, encode, like_a_gpu, monkeypatch, precision):
    options = {"precision": precision, "batch_size": 3}
    alone = kit.stack(encode(source, {"image.size": 64, "vae.latent": "mean"}, **options))
    latest, original = {}, VaeEncoder.encode

    def noted(self, net, tensors):
        latest[self.name] = [weight.data_ptr() for weight in net.parameters()]
        return original(self, net, tensors)

    monkeypatch.setattr(VaeEncoder, "encode", noted)
    out = encode(source, VIEWS, **options)
    assert latest["latent"] == latest["hi_latent"] == latest["low_latent"] != []
    assert np.array_equal(kit.stack(out, "hi_latent"), alone)
