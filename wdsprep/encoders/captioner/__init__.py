"""An entry of the recipe's `captioners` section: a model that writes a text for each sample."""

import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, JsonValue, PositiveFloat, PositiveInt, model_serializer, model_validator

from wdsprep.dataset.manifest import WAY_TO_A_SERVER
from wdsprep.encoders.base import EncoderSpec
from wdsprep.encoders.model_names import absolute_name
from wdsprep.plugins import PluginName
from wdsprep.records import MAIN
from wdsprep.sources.references import check_template, template_fields
from wdsprep.sources.spec import Names
from wdsprep.storage.addresses import is_http

USUAL_PROMPT = (
    "Describe this image in one paragraph of at most 100 words: its subjects, what they do, the setting, the style "
    "and any text that it shows. Begin with the subject."
)
USUAL_PROMPT_FOR_CLIPS = (
    "These images are frames of one video, in order. Describe the video in one paragraph of at most 100 words: its "
    "subjects, how they and the camera move, the setting and the style. Begin with the subject, and mention no frames."
)
USUAL_KEY_VARIABLE = "WDSPREP_API_KEY"


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_sound = is_http(url) and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        raise ValueError("write each `url` as in http://localhost:8000/v1")
    if "@" in parts.netloc or parts.query:
        raise ValueError(f"a `url` takes no login and no query; put the server's key into {USUAL_KEY_VARIABLE}")


class CaptionerSpec(EncoderSpec):
    model: Annotated[str, Field(min_length=1)] | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    use: PluginName | None = None
    prompt: Annotated[str, BeforeValidator(check_template)] = USUAL_PROMPT
    system: str | None = None
    view: Names = ()  # with none, it sees the whole main picture
    size: int = Field(default=1024, ge=16, le=16384)
    frames: int = Field(default=4, ge=1, le=64)  # that it sees of a clip
    max_tokens: PositiveInt = 512
    temperature: float = Field(default=0, ge=0, le=2)
    options: dict[str, JsonValue] = {}
    served: bool = False  # it follows from `url`, and is all that a dataset keeps of that
    # These are never stored, so they always come from the call itself.
    url: Names = ()
    key_env: str = USUAL_KEY_VARIABLE
    requests: int = Field(default=128, ge=1, le=4096)
    timeout: PositiveFloat = 600

    @model_validator(mode="before")
    @classmethod
    def _where_it_runs(cls, data: Any) -> Any:
        """A server knows its model by the very name that was given, even if a folder here has that name."""
        if not isinstance(data, dict):
            return data
        if data.get("url"):
            return data | {"served": True}
        if isinstance(data.get("model"), str) and not data.get("served"):
            return data | {"model": absolute_name(data["model"])}
        return data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """The errors of a whole entry quote none of its values, among which a key may have been put by mistake."""
        if bool(self.model) == bool(self.use):
            raise ValueError("name either a `model`, or a plug-in with `use`")
        if self.served and (self.use or self.revision or self.trust_remote_code):
            raise ValueError("a server runs its own model, so leave `use`, `revision` and `trust_remote_code` out")
        if not re.fullmatch(r"[A-Za-z_]\w*", self.key_env):
            raise ValueError("`key_env` is the name of the environment variable that holds the key, and not the key")
        for url in self.url:
            _check_url(url)
        return self

    @model_serializer(mode="wrap")
    def _as_stored(self, usual: Any, info: Any) -> dict[str, Any]:
        left_out = WAY_TO_A_SERVER if info.mode == "json" else ()
        return {name: value for name, value in usual(self).items() if name not in left_out}

    def __eq__(self, other: object) -> bool:
        """A run may go on with other servers."""
        return isinstance(other, CaptionerSpec) and self.model_dump(mode="json") == other.model_dump(mode="json")

    @property
    def prompt_for_clips(self) -> str:
        return USUAL_PROMPT_FOR_CLIPS if self.prompt == USUAL_PROMPT and self.frames > 1 else self.prompt

    @property
    def quoted_fields(self) -> list[str]:
        return list(dict.fromkeys(template_fields(self.prompt)))

    @property
    def further_views(self) -> tuple[str, ...]:
        return tuple(name for name in self.view if name != MAIN)

    @property
    def has_further_inputs(self) -> bool:
        """Whether an answer may depend on more than the picture that a sample's KEY vouches for."""
        return bool(self.quoted_fields or self.further_views)

    @property
    def sees_whole_pictures(self) -> bool:
        return True

    @property
    def plugin(self) -> str | None:
        return self.use

    @property
    def encoder_class(self) -> str:
        return "wdsprep.encoders.captioner.encoder:CaptionerColumn"
