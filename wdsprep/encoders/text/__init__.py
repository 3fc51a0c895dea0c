"""An entry of the recipe's `text` section."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, NonNegativeInt

from wdsprep.dataset.codecs.state_types import StateType
from wdsprep.dataset.columns import Column
from wdsprep.encoders.base import EncoderSpec, Outputs
from wdsprep.encoders.checkpoint import ModelName
from wdsprep.encoders.tokens import Tokenization


class TextSpec(EncoderSpec):
    """None leaves the choice to the model's family. The manifest records what was chosen."""

    model: ModelName
    subfolder: str | None = None
    revision: str | None = None
    tokenizer: ModelName | None = None
    tokenization: Tokenization | None = None
    outputs: Outputs[Literal["tokens", "mask", "hidden", "pooled"]] | None = None
    max_length: int | None = Field(default=None, ge=2, le=2**17)
    pad_id: NonNegativeInt | None = None
    attention_mask: bool | None = None
    layer: int = -1
    final_norm: bool | None = None
    projected: bool | None = None
    padding: Literal["computed", "zeros", "trim"] | None = None
    store: StateType = "float16"
    trust_remote_code: bool = False

    def as_begun(self, columns: Sequence[Column]) -> "TextSpec":
        if self.padding is None and any(column.settings.get("padding") == "zeros" for column in columns):
            return self.model_copy(update={"padding": "zeros"})
        return self

    @property
    def reads_pixels(self) -> bool:
        return False

    @property
    def encoder_class(self) -> str:
        return "wdsprep.encoders.text.encoder:TextEncoder"
