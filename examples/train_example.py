"""Trains a small denoiser on prepared latents, on one device or under torchrun, and resumes where it stopped.

torchrun --nproc_per_node=2 examples/train_example.py latents --batch-size 2 --steps 20 --checkpoint model.pt
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from diffusers import DDPMScheduler, UNet2DModel

import wdsprep


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoint", type=Path)
    arguments = parser.parse_args()

    cuda, rank = torch.cuda.is_available(), int(os.environ.get("RANK", 0))
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if cuda else "cpu")
    if cuda:
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if cuda else "gloo")

    latent = wdsprep.Dataset(arguments.dataset).manifest["columns"]["latent"]
    loader = wdsprep.Loader(
        arguments.dataset,
        arguments.batch_size,
        columns=["latent"],
        draw=latent["content"] == "moments",
        workers=1,
        every_sample=True,
    )
    channels = len(latent["normalization"]["scale"])
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = UNet2DModel(in_channels=channels, out_channels=channels, block_out_channels=(64, 64), **blocks).to(device)
    model: Any = torch.nn.parallel.DistributedDataParallel(unet) if dist.is_initialized() else unet
    optimizer, scheduler = torch.optim.AdamW(model.parameters(), 3e-4), DDPMScheduler()
    parts, step = {"model": unet, "optimizer": optimizer, "loader": loader}, 0
    if arguments.checkpoint and arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint, device)
        step = saved.pop("step")
        for name, state in saved.items():
            parts[name].load_state_dict(state)

    while step < arguments.steps:
        for batch in loader:
            latents = batch["latent"].to(device, torch.float32)
            noise, times = torch.randn_like(latents), torch.randint(1000, (len(latents),), device=device)
            loss = (model(scheduler.add_noise(latents, noise, times), times).sample - noise).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if rank == 0:
                print(f"epoch {loader.epoch} step {step} loss {loss.item():.3f}", flush=True)
            if step == arguments.steps:
                break

    if arguments.checkpoint and rank == 0:
        torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, arguments.checkpoint)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
