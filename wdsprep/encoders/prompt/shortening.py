"""Spares a text encoder the padding that its pipeline adds and its denoiser never reads.

The pipeline still passes padded tokens and gets padded states. In between, the places that are padding in every
caption of the batch are left out, and come back as zeros.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch


class _Restored(Sequence[torch.Tensor]):
    """The states of all layers. Only those that the pipeline takes are brought back to their full length."""

    def __init__(self, layers: Sequence[torch.Tensor], places: torch.Tensor, length: int) -> None:
        self._layers, self._places, self._length = layers, places, length

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, layer: Any) -> Any:
        states = self._layers[layer]
        return states.new_zeros(len(states), self._length, states.shape[2]).index_copy_(1, self._places, states)


class _Shortener:
    def __init__(self, argument_names: Sequence[str]) -> None:
        self._names = argument_names
        self._kept: tuple[torch.Tensor, int] | None = None  # of the current call: the places, and the full length

    def before(self, _: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[()], dict[str, Any]]:
        inputs, self._kept = dict(zip(self._names, positional, strict=False)) | named, None
        mask = inputs.get("attention_mask")
        if mask is None:
            return (), inputs
        places = mask.bool().any(0).nonzero()[:, 0]
        if inputs.get("position_ids") is None:  # a token's position is then its place, so only the end may go
            places = torch.arange(int(places[-1]) + 1, device=mask.device)
        self._kept = places, mask.shape[1]
        for name in ("input_ids", "attention_mask", "position_ids", "mm_token_type_ids"):
            if inputs.get(name) is not None:
                inputs[name] = inputs[name].index_select(-1, places)
        return (), inputs

    def after(self, _: Any, __: Any, result: Any) -> None:
        if not self._kept:
            return
        if "last_hidden_state" in result:
            result["last_hidden_state"] = _Restored([result["last_hidden_state"]], *self._kept)[0]
        if "hidden_states" in result:
            result["hidden_states"] = _Restored(result["hidden_states"], *self._kept)


def skip_padding(model: torch.nn.Module) -> None:
    shortener = _Shortener(list(inspect.signature(model.forward).parameters))
    model.register_forward_pre_hook(shortener.before, with_kwargs=True)
    model.register_forward_hook(shortener.after)
