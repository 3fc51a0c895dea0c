import diffusers
import kit
import models
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from wdsprep.encoders.vae.still import use_2d_convolutions

SMALL = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 1}
SMALL |= {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
WAN_22 = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}


@pytest.mark.parametrize(
    ("kind", "config"), [("AutoencoderKLQwenImage", {}), ("AutoencoderKLWan", {}), ("AutoencoderKLWan", WAN_22)]
)
@torch.no_grad()
def test_the_2d_form_gives_the_latents_of_diffusers(tmp_path, encode, kind, config):
    torch.manual_seed(0)
    vae = models.shaken(getattr(diffusers, kind)(**SMALL | config))
    fields = {"vae": {"model": str(models.save(tmp_path / "vae", vae)), "latent": "mean", "store": "float32"}}
    out = encode(kit.write_tars(tmp_path / "in", 1, 3), fields | {"image": {"size": "48x32", "keep": True}})
    assert kit.runtime(out) == ("2d", "fp32")
    pixels = torch.cat([kit.signed(sample["png"]) for sample in kit.samples(out)])
    assert kit.distance(kit.stack(out), vae.encode(pixels[:, :, None]).latent_dist.mean[:, :, 0]) < 1e-5


def test_it_spares_qwen_image_over_half_of_its_arithmetic():
    def operations():
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            vae.encode(torch.empty(1, 3, 1, 1024, 1024))
        return counter.get_total_flops()

    with torch.device("meta"):
        vae = diffusers.AutoencoderKLQwenImage()
        before = operations()
        use_2d_convolutions(vae)
        assert operations() < 0.4 * before
