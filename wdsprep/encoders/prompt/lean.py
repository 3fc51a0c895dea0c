"""Spares a text encoder the tokens that are nothing new: the padding, and the start of the pipeline's template.

The pipeline still passes padded tokens and gets padded states. In between, each caption's tokens are moved to the
front, those of the template are taken off, and captions of similar length run together. Padding comes back as zeros,
so this suits only a denoiser that ignores it. Moving tokens changes nothing, because the text encoders of all
families go by the distances between tokens.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from wdsprep.encoders.base import is_out_of_memory
from wdsprep.encoders.devices import kind_of
from wdsprep.encoders.length_groups import length_groups
from wdsprep.encoders.prompt.prefix import Prefix
from wdsprep.errors import describe

_BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")


class LeanFailure(RuntimeError):
    """The fault may be this form's, and not a caption's."""


@dataclass(frozen=True, slots=True)
class _PlacedResult:
    """A result of the model, and where its states belong in the padded batch."""

    result: Mapping[str, Any]
    rows: torch.Tensor  # [n, 1]
    places: torch.Tensor  # [n, length]
    is_real: torch.Tensor  # [n, length]


class _PaddedStates(Sequence[torch.Tensor]):
    """The states of all layers. Only those that the pipeline takes are put together."""

    def __init__(self, pieces: Sequence[_PlacedResult], shape: torch.Size) -> None:
        self._pieces, self._shape = pieces, shape

    def __len__(self) -> int:
        return len(self._pieces[0].result["hidden_states"])

    def __getitem__(self, layer: Any) -> Any:
        return self._joined([piece.result["hidden_states"][layer] for piece in self._pieces])

    def last(self) -> torch.Tensor:
        return self._joined([piece.result["last_hidden_state"] for piece in self._pieces])

    def _joined(self, states: Sequence[torch.Tensor]) -> torch.Tensor:
        whole = states[0].new_zeros(*self._shape, states[0].shape[-1])
        for piece, values in zip(self._pieces, states, strict=True):
            whole[piece.rows, piece.places] = values[:, : piece.places.shape[1]].where(piece.is_real[..., None], 0)
        return whole


def _needed_places(is_real: torch.Tensor, has_positions: bool) -> torch.Tensor:
    """Padding between real tokens counts in their distances, unless the pipeline states the positions."""
    if has_positions:
        return is_real
    has_real_before = is_real.cumsum(1) > 0
    has_real_after = is_real.flip(1).cumsum(1).flip(1) > 0
    return has_real_before & has_real_after


def _taken(inputs: Mapping[str, torch.Tensor], rows: torch.Tensor, places: torch.Tensor) -> dict[str, torch.Tensor]:
    """A model that sees pictures has several positions for each token, on an axis before the batch's."""
    return {name: x[..., rows, places] if name == "position_ids" else x[rows, places] for name, x in inputs.items()}


class _LeanForward:
    """Takes the place of the `forward` of a model's stack of layers."""

    def __init__(self, stack: Any, prefix_tokens: Sequence[int]) -> None:
        self._forward = stack.forward
        self._names = list(inspect.signature(stack.forward).parameters)
        self._prefix = Prefix(stack, prefix_tokens) if prefix_tokens else None

    def __call__(self, *positional: Any, **named: Any) -> Any:
        given = dict(zip(self._names, positional, strict=False)) | named
        inputs = {name: given[name] for name in _BY_TOKEN if given.get(name) is not None}
        options = {name: x for name, x in given.items() if name not in _BY_TOKEN and x is not None}
        if "attention_mask" not in inputs or any(map(torch.is_tensor, options.values())):
            return self._forward(*positional, **named)
        try:
            return self._run(inputs, options)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise LeanFailure(describe(error)) from error

    def _run(self, inputs: Mapping[str, torch.Tensor], options: Mapping[str, Any]) -> Any:
        is_real = inputs["attention_mask"] != 0
        is_needed = _needed_places(is_real, "position_ids" in inputs)
        needed_first = (~is_needed).int().argsort(dim=1, stable=True)
        lengths, short_first = is_needed.sum(1).clamp_min(1).sort(stable=True)
        sorted_lengths, all_rows = lengths.tolist(), short_first[:, None]

        def piece(result: Any, rows: torch.Tensor, places: torch.Tensor) -> _PlacedResult:
            return _PlacedResult(result, rows, places, is_real[rows, places])

        pieces, known = [], 0
        if self._prefix:  # the model needs at least one token of each caption
            places = needed_first[short_first, : min(len(self._prefix), sorted_lengths[0] - 1)]
            known = self._prefix.shared_by(_taken(inputs, all_rows, places))
            if known:
                result, earlier_tokens = self._prefix.computed(options, known)
                pieces.append(piece(result, all_rows, places[:, :known]))
                options = {**options, **earlier_tokens}

        call_tokens = kind_of(is_real.device).call_tokens
        for group in length_groups([length - known for length in sorted_lengths], call_tokens):
            rows = all_rows[group.captions]
            places = needed_first[rows[:, 0], : known + group.length]
            new = _taken(inputs, rows, places[:, known:])
            new["attention_mask"] = inputs["attention_mask"][rows, places]  # it covers the known tokens too
            result = self._forward(**new, **options)
            pieces.append(piece(result, rows, places[:, known:]))

        states = _PaddedStates(pieces, is_real.shape)
        return type(result)(
            last_hidden_state=states.last(), hidden_states=states if "hidden_states" in result else None
        )


def make_lean(model: Any, prefix_tokens: Sequence[int]) -> None:
    """`prefix_tokens` are those that the pipeline puts before every caption, if the model is causal."""
    stack = model.get_decoder()
    stack.forward = _LeanForward(stack, prefix_tokens)
