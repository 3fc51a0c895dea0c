"""Text encoders with no weights. Through them, a pipeline shows its shapes before anything large is downloaded."""

import hashlib
from typing import Any

import torch

from wdsprep.encoders.prompt.index import Part
from wdsprep.encoders.prompt.weights import without_weights


class Outline:
    """Makes such encoders, and keeps a digest of the tokens that they are fed."""

    def __init__(self) -> None:
        self.tokens = hashlib.sha256()

    def encoder(self, part: Part, config: Any) -> Any:
        """Its states are all ones."""
        from transformers.modeling_outputs import BaseModelOutputWithPooling
        from transformers.models.clip.modeling_clip import CLIPTextModelOutput

        model, text = without_weights(part, config), config.get_text_config()

        def forward(input_ids: torch.Tensor, *_: Any, **__: Any) -> Any:
            self.tokens.update(str(input_ids.tolist()).encode())
            states = torch.ones(1).expand(*input_ids.shape, text.hidden_size)
            outputs = {"last_hidden_state": states, "hidden_states": (states,) * (text.num_hidden_layers + 1)}
            if part.class_name == "CLIPTextModelWithProjection":
                return CLIPTextModelOutput(text_embeds=torch.ones(len(states), text.projection_dim), **outputs)
            return BaseModelOutputWithPooling(pooler_output=states[:, 0], **outputs)

        model.forward = forward
        getattr(model, "text_model", model).final_layer_norm = torch.nn.Identity()  # `clip_skip` calls it directly
        # Pipelines take an encoder's device and type from its first parameter.
        model.first = torch.nn.Parameter(torch.zeros(1))
        return model
