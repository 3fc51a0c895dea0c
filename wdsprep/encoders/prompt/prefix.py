"""The tokens that a pipeline puts before every caption, computed once.

In a causal model no token sees a later one. So these tokens' states, keys and values are the same for all captions.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import DynamicCache


class _EarlierTokens(DynamicCache):
    """Gives each caption of a batch the same earlier keys and values, and keeps none of the new ones."""

    def __init__(self, whole: DynamicCache, length: int) -> None:
        super().__init__()
        for number, layer in enumerate(whole.layers):
            super().update(layer.keys[:, :, :length], layer.values[:, :, :length], number)

    def update(self, keys: torch.Tensor, values: torch.Tensor, number: int, *_: Any, **__: Any) -> Any:
        layer = self.layers[number]
        pairs = (layer.keys, keys), (layer.values, values)
        return tuple(torch.cat([earlier.expand(len(new), -1, -1, -1), new], 2) for earlier, new in pairs)


class Prefix:
    def __init__(self, stack: Any, tokens: Sequence[int]) -> None:
        self._forward, self._embed = stack.forward, stack.get_input_embeddings()
        self._tokens = torch.tensor([tokens], device=self._embed.weight.device)
        # transformers renamed this argument within the versions that wdsprep allows.
        takes_cache = "cache" in inspect.signature(stack.forward).parameters
        self._cache_argument = "cache" if takes_cache else "past_key_values"
        self._result: Any = None
        self._keys_and_values: Any = None

    def __len__(self) -> int:
        return self._tokens.shape[1]

    def shared_by(self, starts: Mapping[str, torch.Tensor]) -> int:
        """With how many of the tokens every row begins. `starts` holds the model's inputs for the rows' first places.

        That may be fewer than all: a caption's first letters can merge with the template's last ones.
        """
        agrees = starts["attention_mask"] != 0
        tokens = self._tokens[:, : agrees.shape[1]]
        if "input_ids" in starts:
            agrees &= starts["input_ids"] == tokens
        else:
            agrees &= (starts["inputs_embeds"] == self._embed(tokens)).all(2)
        if "position_ids" in starts:
            is_in_place = starts["position_ids"] == torch.arange(tokens.shape[1], device=tokens.device)
            agrees &= is_in_place.all(0) if is_in_place.ndim == 3 else is_in_place
        return int(agrees.all(0).cumprod(0).sum())

    def computed(self, options: Mapping[str, Any], length: int) -> tuple[Any, dict[str, Any]]:
        """The model's result for the tokens, and the argument that makes it go on after the first `length` of them.

        They are computed within the pipeline's first call, since a pipeline may alter its model while it calls it.
        """
        if self._result is None:
            cache = DynamicCache()
            arguments = {**options, "output_hidden_states": True, self._cache_argument: cache}
            self._result, self._keys_and_values = self._forward(input_ids=self._tokens, **arguments), cache
        return self._result, {self._cache_argument: _EarlierTokens(self._keys_and_values, length)}
