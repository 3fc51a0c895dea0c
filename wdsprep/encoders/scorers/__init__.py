"""An entry of the recipe's `scorers` section: a model that gives each sample one number."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, JsonValue, StrictInt, model_validator

from wdsprep.encoders.base import EncoderSpec
from wdsprep.encoders.checkpoint import ModelName
from wdsprep.plugins import PluginName
from wdsprep.records import MAIN

Output = Literal["softmax", "sigmoid", "logit", "cosine"]


def _as_a_word(label: Any) -> Any:
    """YAML reads the label `true` as a boolean."""
    return str(label).lower() if isinstance(label, bool) else label


class ScorerSpec(EncoderSpec):
    model: ModelName | None = None
    subfolder: str | None = None
    revision: str | None = None
    label: Annotated[StrictInt | str | None, BeforeValidator(_as_a_word)] = None  # a classifier's class
    output: Output | None = None  # None is what the model's own pipeline gives
    view: str = MAIN
    use: PluginName | None = None
    options: dict[str, JsonValue] = {}
    with_caption: bool = False  # the plug-in gets the captions too
    trust_remote_code: bool = False

    @model_validator(mode="after")
    def _a_model_or_a_plugin(self) -> "ScorerSpec":
        if bool(self.model) == bool(self.use):
            raise ValueError("a scorer has either a `model`, or a plug-in in `use`")
        if self.model and ".py:" in self.model:
            raise ValueError(
                f"{self.model} is a plug-in, so name it in `use`, as in --set scorers.NAME.use=FILE.py:NAME"
            )
        if self.model and (self.options or self.with_caption):
            raise ValueError("`options` and `with_caption` are for a plug-in in `use`, and there is none")
        if self.use and (self.label is not None or self.output):
            raise ValueError("a plug-in returns the score itself, so leave `label` and `output` out")
        return self

    @property
    def own_view(self) -> str:
        return self.view

    @property
    def sees_whole_pictures(self) -> bool:
        return True

    @property
    def reads_captions(self) -> bool:
        """Whether it may. Without a label, only the model's config tells, and so do its columns."""
        return self.with_caption if self.use else self.label is None

    @property
    def plugin(self) -> str | None:
        return self.use

    @property
    def encoder_class(self) -> str:
        if self.use:
            return "wdsprep.encoders.scorers.plugin:PluginScorer"
        return "wdsprep.encoders.scorers.kinds:scorer_for"
