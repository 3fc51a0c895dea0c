"""What a pipeline feeds its language model. It is watched at work, so no template is written a second time."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Fed(NamedTuple):
    """One row of a call."""

    tokens: torch.Tensor
    is_real: torch.Tensor


def is_causal(model: Any) -> bool:
    """Whether no token sees a later one."""
    attentions = [module for module in model.get_decoder().modules() if hasattr(module, "is_causal")]
    return bool(attentions) and all(attention.is_causal for attention in attentions)


def rows_fed_to(model: torch.nn.Module, run: Callable[[], object]) -> list[Fed]:
    """Of all the calls that `run` makes with an attention mask."""
    rows: list[Fed] = []

    def note(_: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        inputs = dict(zip(("input_ids", "attention_mask"), positional, strict=False)) | named
        if inputs.get("attention_mask") is not None:
            rows.extend(map(Fed, inputs["input_ids"], inputs["attention_mask"] != 0))

    with model.register_forward_pre_hook(note, with_kwargs=True):
        run()
    return rows


def common_start(rows: list[Fed]) -> list[int]:
    """The real tokens with which all the rows begin."""
    tokens: Any = [row.tokens[row.is_real].tolist() for row in rows]
    return list(os.path.commonprefix(tokens))


def leading_padding(rows: list[Fed]) -> torch.Tensor:
    """[rows, places]: True before each row's first real token."""
    return torch.stack([row.is_real.cumsum(0) == 0 for row in rows])


def give_image_tokens_their_places(model: Any) -> None:
    """Qwen2.5-VL was trained with a row and a column for each token of a picture, which transformers 4 always gave.

    transformers 5 does so only if it is told which tokens those are, and the editing pipelines do not tell it.
    """

    def mark(_: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if named.get("mm_token_type_ids") is None:
            named["mm_token_type_ids"] = (named["input_ids"] == model.config.image_token_id).int()
        return positional, named

    model.register_forward_pre_hook(mark, with_kwargs=True)
