"""Reaching inside other people's transformers."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from wdsprep.encoders.checkpoint import Checkpoint, check_complete, loading
from wdsprep.encoders.devices import kind_of


def load_config(checkpoint: Checkpoint, trust_remote_code: bool = False) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with loading(checkpoint.model):
        return transformers.AutoConfig.from_pretrained(
            checkpoint.model, **checkpoint.arguments, trust_remote_code=trust_remote_code
        )


def load_pretrained(kind: Any, checkpoint: Checkpoint, dtype: torch.dtype, **options: Any) -> Any:
    """`kind` is a class of transformers, or its name."""
    import transformers

    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # for a pickle, it would ask the Hub to convert it
    options["use_kernels"] = False  # or transformers may fetch compiled layers from the Hub, at no pinned revision
    options["variant"] = checkpoint.fetch_weights("model")
    if checkpoint.file("adapter_config.json"):  # transformers applies it, if peft is installed
        checkpoint.fetch_weights("adapter_model")
    with loading(checkpoint.model):
        if isinstance(kind, str):
            kind = getattr(transformers, kind)
        model, report = kind.from_pretrained(
            checkpoint.model, **checkpoint.arguments, dtype=dtype, output_loading_info=True, **options
        )
    check_complete(checkpoint.model, [*report["missing_keys"], *report["mismatched_keys"]])
    return model.eval().requires_grad_(False)


def tower_config(config: Any, part: str) -> Any:
    """One tower of a CLIP or SigLIP. The projection's true width stands only in the whole model's config."""
    tower = getattr(config, part, None) or config
    if tower is not config and hasattr(config, "projection_dim"):
        tower.projection_dim = config.projection_dim
    return tower


def find_module(model: torch.nn.Module, names: Sequence[str]) -> torch.nn.Module | None:
    """The outermost module that has one of these names and is in no numbered block."""
    found = [
        (path.count("."), module)
        for path, module in model.named_modules()
        if path.rpartition(".")[2] in names and not any(part.isdigit() for part in path.split("."))
    ]
    if not found:
        return None
    return min(found, key=lambda item: item[0])[1]


@contextlib.contextmanager
def input_of(module: torch.nn.Module | None) -> Iterator[list[torch.Tensor]]:
    """Collects what `module` is called with."""
    seen: list[torch.Tensor] = []
    hook = None
    if module:
        hook = module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    try:
        yield seen
    finally:
        if hook:
            hook.remove()


def narrow_products(model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """For use under autocast, which leaves the residual stream in fp32 and so halves the error."""
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d) and dtype == torch.bfloat16:
            # The patch embedding: with pixels in bf16, the worst image's error doubles.
            module.forward = torch.autocast(device.type, enabled=False)(module.forward)  # type: ignore[method-assign]
        elif isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            module.to(dtype)


def autocast(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    if dtype == torch.float32:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype)


@contextlib.contextmanager
def masks_without_waiting(device: torch.device) -> Iterator[None]:
    """Has transformers build its attention mask without first testing whether the mask is all ones.

    The model still builds the mask itself, so a sliding window or a mix of layer types stays as it is.
    """
    if not kind_of(device).queues_work:
        yield
        return
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as builders

    usual = builders["sdpa"]

    def always_build(*arguments: Any, **options: Any) -> Any:
        if options.get("attention_mask") is not None:
            options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return usual(*arguments, **options)

    builders["sdpa"] = always_build
    try:
        yield
    finally:
        builders["sdpa"] = usual
