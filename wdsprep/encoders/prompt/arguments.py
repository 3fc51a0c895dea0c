"""How `encode_prompt` is called: as the pipeline's `__call__` calls it, whose defaults often differ from its own."""

import inspect
import json
import re
from collections.abc import Mapping
from typing import Any

import torch

from wdsprep.errors import UsageError

# These carry prompts or their encodings, or concern generation alone.
_NOT_A_SETTING = re.compile(r"(negative_|pooled_)*prompt.*|image.*|num_.*|lora_scale|self|kwargs")


def _suits(value: Any, default: Any) -> bool:
    if default is None:
        return True
    if isinstance(default, list | tuple):
        return value is None or isinstance(value, list)  # None turns Sana's instruction off
    if type(default) is int:
        return type(value) is int and value > 0
    return type(value) is type(default)


def call_settings(pipeline: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that `__call__` passes on, as JSON. `options` replaces some of them."""
    offered = inspect.signature(pipeline.__call__).parameters
    names = [name for name in inspect.signature(pipeline.encode_prompt).parameters if name in offered]
    defaults = {name: offered[name].default for name in names if not _NOT_A_SETTING.fullmatch(name)}
    if unknown := sorted(options.keys() - defaults.keys()):
        known = ", ".join(defaults) or "none"
        raise UsageError(f"prompt.options names {unknown[0]}, but the options of {pipeline.__name__} are: {known}")
    for name, value in options.items():
        if not _suits(value, defaults[name]):
            example = json.dumps(defaults[name])[:60]
            raise UsageError(
                f"prompt.options.{name} is {json.dumps(value)}; give a value of the same kind as {example}"
            )
    return json.loads(json.dumps(defaults | dict(options)))


def call_arguments(pipeline: Any, captions: list[str], device: torch.device, guided: bool) -> dict[str, Any]:
    """The other arguments: one encoding for each caption and, if `guided`, one for the default negative prompt."""
    arguments = {
        "prompt": list(captions),  # Z-Image writes into the list
        "prompt_2": None,
        "prompt_3": None,
        "device": device,
        "batch_size": len(captions),
        "num_images_per_prompt": 1,
        "do_classifier_free_guidance": guided,
    }
    if guided:
        arguments["negative_prompt"] = inspect.signature(pipeline.__call__).parameters["negative_prompt"].default
    taken = inspect.signature(pipeline.encode_prompt).parameters
    return {name: value for name, value in arguments.items() if name in taken}
