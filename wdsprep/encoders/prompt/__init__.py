"""The recipe's `model` and `prompt`: the text conditioning of a diffusers pipeline, from its own `encode_prompt`."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, JsonValue

from wdsprep.dataset.codecs.state_types import StateType
from wdsprep.encoders.base import EncoderSpec
from wdsprep.encoders.checkpoint import ModelName
from wdsprep.encoders.tokens import Tokenization
from wdsprep.records import Spec

NAME = "prompt"  # of the encoder, and the start of its columns' names


def _folder_of_index(model: str) -> str:
    return model.removesuffix("/model_index.json")


PipelineName = Annotated[ModelName, AfterValidator(_folder_of_index)]


def _one_or_several(names: Any) -> Any:
    """A list in YAML, or `control,style` on the command line. A list of one is that name."""
    if isinstance(names, str):
        names = names.replace(" ", "").split(",")
    if isinstance(names, list | tuple) and len(names) == 1:
        return names[0]
    return names or None


class PromptSpec(Spec):
    options: dict[str, JsonValue] = {}  # arguments of `encode_prompt`, in place of the pipeline's defaults
    parts: dict[str, ModelName] = {}  # text encoders and tokenizers that come from elsewhere
    tokenization: Tokenization | None = None  # `trained`, unless a dataset goes on that began with other tokens
    store: StateType = "float16"
    view: Annotated[str | tuple[str, ...] | None, BeforeValidator(_one_or_several)] = None  # the controls, in order
    empty_instruction: bool = False  # it is encoded for each sample, since the text encoder sees its controls

    @property
    def views(self) -> tuple[str, ...]:
        if isinstance(self.view, str):
            return (self.view,)
        return self.view or ()


class PipelinePrompt(PromptSpec, EncoderSpec):
    """The `prompt` section together with the pipeline that it speaks of."""

    model: str

    @property
    def reads_pixels(self) -> bool:
        return bool(self.view)

    @property
    def further_views(self) -> tuple[str, ...]:
        return self.views[1:]

    @property
    def reads_captions(self) -> bool:
        return True

    @property
    def encoder_class(self) -> str:
        return "wdsprep.encoders.prompt.encoder:PromptEncoder"
