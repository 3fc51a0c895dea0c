"""Decides whether `make encode` needs a stand-in for the default VAE, and makes one if so.

It takes the flags that `wdsprep encode` will get, and prints nothing, or the further flags that name the stand-in and
an output folder of its own. So its latents are never where real ones belong. Only the built-in sample is encoded so.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

from wdsprep.commands.flags import recipe_changes
from wdsprep.encoders.checkpoint import ModelUnavailable
from wdsprep.encoders.vae import DEFAULT_MODEL
from wdsprep.errors import UsageError
from wdsprep.recipe.loading import load_recipe
from wdsprep.records import MAIN

FOLDER = Path("sample/stand-in-vae")
OUT = Path("sample/demonstration")


def sd_architecture() -> Any:
    """SD's VAE with seeded random weights."""
    import diffusers
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        vae = diffusers.AutoencoderKL(
            block_out_channels=(128, 256, 512, 512),
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            layers_per_block=2,
        )
    return vae.eval().requires_grad_(False)


def write_stand_in(folder: Path) -> None:
    """Its config marks it, so that every dataset that is made with it says so."""
    from wdsprep.encoders.vae.pretrained import STAND_IN_KEY

    if folder.exists():
        return
    partial = folder.with_suffix(".partial")
    sd_architecture().save_pretrained(partial)
    config = json.loads((partial / "config.json").read_text())
    (partial / "config.json").write_text(json.dumps(config | {STAND_IN_KEY: True}, indent=2))
    partial.rename(folder)


def _why_a_stand_in_is_needed(arguments: list[str]) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in ("--recipe", "--model", "--vae"):
        parser.add_argument(name)
    parser.add_argument("--set", action="append")
    flags, _ = parser.parse_known_args(arguments)

    named = {"model": flags.model, "vae" if flags.vae == "none" else "vae.model": flags.vae}
    recipe = load_recipe(flags.recipe, recipe_changes(named, flags.set))
    if recipe.model or not recipe.vae or recipe.vae.use or recipe.vae.model != DEFAULT_MODEL:
        return None
    import torch

    try:
        recipe.vae.bind("latent", recipe.all_views()[MAIN]).load(torch.device("cpu"), torch.float32)
    except ModelUnavailable as error:
        return str(error)
    return None


def main(arguments: list[str]) -> None:
    try:
        reason = _why_a_stand_in_is_needed(arguments)
    except (UsageError, OSError, argparse.ArgumentError):
        return  # the command itself meets the same fault, and reports it
    if reason:
        print(f"warning: {reason}.", file=sys.stderr)
        print(f"As a demonstration, a stand-in with random weights encodes the sample into {OUT}.", file=sys.stderr)
        write_stand_in(FOLDER)
        shutil.rmtree(OUT, ignore_errors=True)  # the last one may have had other flags
        print(f"--set vae.model={FOLDER} --out {OUT}")


if __name__ == "__main__":
    main(sys.argv[1:])
