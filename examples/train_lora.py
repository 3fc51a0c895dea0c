"""Trains a LoRA on a dataset of `wdsprep encode --model`. If it stops, run the same command again to go on.

python train_lora.py latents --out lora
accelerate launch --multi_gpu train_lora.py latents --out lora
"""

import argparse
import functools
import math
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import accelerate
import batches
import peft
import pretrained
import safetensors.torch
import torch
import video_families
from torch.utils.checkpoint import checkpoint

import wdsprep

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def stop(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("dataset", help="its folder or URL")
    add("--out", type=Path, required=True, help="the folder for the LoRA and the checkpoint")
    add("--steps", type=positive, default=1000, help="in all, with those of earlier runs")
    add("--batch-size", type=positive, default=1, help="for each process")
    add("--learning-rate", type=float, default=1e-4)
    add("--rank", type=positive, default=16, help="the LoRA's")
    add("--caption-dropout", type=float, default=0.0, help="the chance that a sample gets the empty caption")
    add("--precision", choices=DTYPES, default="bf16" if has_bf16 else "fp32", help="that of the frozen weights")
    add("--model", help="the pipeline, if it is not where the manifest says: a folder, a Hub name or FILE@PIPELINE")
    add("--low-noise", action="store_true", help="train the second denoiser of Wan 2.2")
    add("--from-first-frame", action="store_true", help="train image-to-video, where a model serves both tasks")
    add("--print-every", type=positive, default=10, help="the steps between two lines with the mean loss")
    add("--save-every", type=positive, default=100, help="the steps between two checkpoints")
    add("--seed", type=int, default=0)
    return parser.parse_args(words)


def add_lora(denoiser: Any, rank: int) -> list[torch.nn.Parameter]:
    """To every linear layer of the attention. With an alpha that equals the rank, a file needs no config."""
    linear = [name for name, layer in denoiser.named_modules() if isinstance(layer, torch.nn.Linear)]
    layers = [name for name in linear if re.search(r"(attn\d?|attention)\.", name)]
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=layers), denoiser)
    trained = [parameter for parameter in denoiser.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()  # half precision would round small updates away
    return trained


class Training:
    def __init__(self, options: argparse.Namespace, accelerator: accelerate.Accelerator) -> None:
        self.options, self.accelerator, self.step = options, accelerator, 0
        self.loader = batches.open_loader(
            options.dataset, options.batch_size, seed=options.seed, caption_dropout=options.caption_dropout
        )
        manifest, self.dtype = self.loader.manifest, DTYPES[options.precision]
        self.predict = video_families.function_for(manifest, options.from_first_frame)
        self.denoiser, self.prefix, self.add_noise = pretrained.load(
            manifest, options.model, self.dtype, options.low_noise
        )
        # This saves memory. diffusers' own function takes no keywords, which HunyuanImage's blocks need.
        self.denoiser.enable_gradient_checkpointing(functools.partial(checkpoint, use_reentrant=False))
        torch.manual_seed(options.seed)
        self.trained = add_lora(self.denoiser.train(), options.rank)
        optimizer = torch.optim.AdamW(self.trained, options.learning_rate)
        self.model, self.optimizer = accelerator.prepare(self.denoiser, optimizer)

        # The parts of a checkpoint. accelerate's own `save_state` would write the frozen weights too.
        model = options.model or manifest["models"]["prompt"]["model"]
        self.settings = {
            "model": model,
            "rank": options.rank,
            "low_noise": options.low_noise,
            "from_first_frame": options.from_first_frame,
        }
        self.parts = {"optimizer": self.optimizer, "loader": self.loader, "scaler": accelerator.scaler}
        self.checkpoint = options.out / "checkpoint.pt"
        options.out.mkdir(parents=True, exist_ok=True)
        if self.checkpoint.exists():
            self.resume()

    def resume(self) -> None:
        saved = torch.load(self.checkpoint, "cpu")
        if saved["settings"] != self.settings:
            raise ValueError(f"{self.checkpoint} is for {saved['settings']}, not {self.settings}; give another --out")
        self.step = saved["step"]
        peft.set_peft_model_state_dict(self.denoiser, saved["lora"])
        for name, part in self.parts.items():
            if part is not None and name in saved:
                part.load_state_dict(saved[name])
        self.optimizer.param_groups[0]["lr"] = self.options.learning_rate  # not the checkpoint's
        self.accelerator.print(f"going on after step {self.step}")

    def save(self) -> None:
        """Each file gets its name only when it is whole. The LoRA goes first, so it is never behind the checkpoint."""
        lora, unfinished = peft.get_peft_model_state_dict(self.denoiser), self.options.out / "unfinished"
        named = {f"{self.prefix}.{name}": tensor for name, tensor in lora.items()}
        unfinished.write_bytes(safetensors.torch.save(named, {"format": "pt"}))  # save_file lets no one else read it
        unfinished.replace(self.options.out / "pytorch_lora_weights.safetensors")
        states = {name: part.state_dict() for name, part in self.parts.items() if part is not None}
        torch.save({"settings": self.settings, "step": self.step, "lora": lora, **states}, unfinished)
        unfinished.replace(self.checkpoint)

    def learn_from(self, batch: batches.Batch) -> float:
        """One step. Its noise follows from its number, so a resumed run draws the same."""
        accelerator = self.accelerator
        torch.manual_seed(hash((self.options.seed, self.step, accelerator.process_index)))
        batch = batches.on_device(batch, self.loader.manifest, accelerator.device, self.dtype)
        prediction, target = self.predict(self.model, batch, self.add_noise)
        loss = (batch["weights"] * (prediction.float() - target) ** 2).mean()
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        return accelerator.reduce(loss.detach(), "mean").item()

    def run(self) -> None:
        options, losses, stream = self.options, [], endless(self.loader)
        while self.step < options.steps:
            losses.append(self.learn_from(next(stream)))
            if not math.isfinite(losses[-1]):
                stop(f"the loss of step {self.step} is {losses[-1]}; lower --learning-rate, or raise --precision", 1)
            is_last = self.step == options.steps
            if is_last or self.step % options.print_every == 0:
                self.accelerator.print(f"step {self.step} loss {statistics.mean(losses):.4f}", flush=True)
                losses.clear()
            if self.accelerator.is_main_process and (is_last or self.step % options.save_every == 0):
                self.save()
        self.accelerator.print(f"the LoRA is in {options.out}")


def endless(loader: wdsprep.Loader) -> Iterator[batches.Batch]:
    while True:
        yield from loader


def main(words: Sequence[str] | None = None) -> None:
    options = parse(words)
    # In some denoisers, the last block's layers for the text have no effect on the picture.
    ddp = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    accelerator = accelerate.Accelerator(
        mixed_precision=options.precision.replace("fp32", "no"),
        cpu=not torch.accelerator.is_available(),  # or torchrun's processes would each train alone on CPUs
        kwargs_handlers=[ddp],
    )
    try:
        training = Training(options, accelerator)
    except (wdsprep.UsageError, OSError, ValueError) as error:
        stop(str(error), 2)
    training.run()
    accelerator.end_training()


if __name__ == "__main__":
    main()
