"""What in_musubi.py and in_sd_scripts.py share. It imports nothing of wdsprep."""

import contextlib
import json
import pickle
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file


class Pipeline:
    """The parts of a small pipeline's folder."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.index = json.loads((self.folder / "model_index.json").read_text())
        self.suffixes = [x for x in ("", "_2", "_3") if f"text_encoder{x}" in self.index]
        self.vae_config = json.loads((self.folder / "vae/config.json").read_text())
        self.vae_weights = load_file(self.folder / "vae/diffusion_pytorch_model.safetensors")

    def encoder(self, suffix=""):
        kind = getattr(transformers, self.index[f"text_encoder{suffix}"][1])
        encoder, report = kind.from_pretrained(self.folder / f"text_encoder{suffix}", output_loading_info=True)
        assert not report["missing_keys"], report
        return encoder.eval()

    def tokenizer(self, suffix=""):
        kind = getattr(transformers, self.index[f"tokenizer{suffix}"][1])
        return kind.from_pretrained(self.folder / f"tokenizer{suffix}")

    def processor(self, part):
        return getattr(transformers, self.index[part][1]).from_pretrained(self.folder / part)

    @property
    def original_vae_config(self):
        """In the terms of the VAE's original code, like the weights that `into` loads."""
        config, sizes = self.vae_config, {"resolution": 64, "in_channels": 3, "out_ch": 3, "ch": 32}
        sizes |= {"ch_mult": [width // 32 for width in config["block_out_channels"]]}
        return sizes | {"num_res_blocks": config["layers_per_block"], "z_channels": config["latent_channels"]}

    def into(self, vae):
        weights = load_file(self.folder.parent / "original_vae.safetensors")
        weights |= {f"encoder.{name}": x for name, x in weights.items() if name.startswith("quant_conv")}
        vae.load_state_dict({name: x if "decoder" in name else weights[name] for name, x in vae.state_dict().items()})
        return vae.eval()

    def flux_vae(self, models):
        factors = {"scale_factor": self.vae_config["scaling_factor"], "shift_factor": self.vae_config["shift_factor"]}
        return self.into(models.AutoEncoder(models.AutoEncoderParams(**self.original_vae_config, **factors)))


@contextlib.contextmanager
def _noise(value):
    with (
        mock.patch("torch.randn_like", lambda like: torch.full_like(like, value)),
        mock.patch("torch.randn", lambda shape, **_: torch.full(shape, value)),
    ):
        yield


def with_each_noise(cache, draws):
    """What `cache` gives if all noise is 0, and if all is 1. A trainer that never draws runs only with the 1."""
    results = []
    for value in (0.0, 1.0) if draws else (1.0,):
        with _noise(value), torch.no_grad():
            results.append(cache())
    return results[0], results[-1]


def main(run):
    """JOB has a job for each name. A result is the traceback if that job failed."""
    torch.set_num_threads(1)
    results = {}
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        try:
            results[name] = run(job)
        except (Exception, SystemExit):  # the others can still be compared
            results[name] = traceback.format_exc()
    Path(sys.argv[2]).write_bytes(pickle.dumps(results))
