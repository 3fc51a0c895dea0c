"""Finds and loads open_clip's models, for both of their towers.

open_clip:ARCH/TAG          one of its published checkpoints
open_clip:ARCH/FILE         local weights for a known architecture
open_clip:hf-hub:OWNER/NAME and open_clip:FOLDER, which hold an open_clip_config.json
"""

import os
from dataclasses import dataclass
from typing import Any

from wdsprep.encoders.checkpoint import Checkpoint, loading
from wdsprep.encoders.tokenizer_files import VOCABULARIES, fetch_tokenizer_files
from wdsprep.errors import UsageError

PREFIX = "open_clip:"
_CONFIG = "open_clip_config.json"
_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")


@dataclass(frozen=True)
class OpenClip:
    name: str
    architecture: str | None  # None if the checkpoint has its own config
    config: dict[str, Any]
    preprocess: dict[str, Any]
    checkpoint: Checkpoint | None  # None if no weights were asked for
    files: tuple[str, ...] = _WEIGHTS

    @classmethod
    def find(cls, name: str, revision: str | None, weights: bool = True) -> "OpenClip":
        import open_clip

        rest = name.removeprefix(PREFIX)
        if rest.startswith("hf-hub:") or os.path.isdir(rest):
            checkpoint = Checkpoint.find(rest.removeprefix("hf-hub:"), None, revision, markers=[_CONFIG])
            stored = checkpoint.json(_CONFIG)
            return cls(name, None, stored.get("model_cfg", {}), stored.get("preprocess_cfg", {}), checkpoint)
        architecture, _, tag = rest.partition("/")
        if not (config := open_clip.get_model_config(architecture)):
            raise UsageError(f"open_clip has no architecture {architecture}; write open_clip:ViT-L-14/openai, say")
        if not weights:
            return cls(name, architecture, config, {}, None)
        if os.path.isfile(tag):
            return cls(name, architecture, config, {}, Checkpoint.find(os.path.abspath(tag), None, None))
        published = open_clip.get_pretrained_cfg(architecture, tag)
        if not published.get("hf_hub"):
            tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture)) or "none"
            raise UsageError(f"{name}: after the slash, name a weights file or one of the tags {tags}")
        repository, _, file = published["hf_hub"].rpartition("/")
        files = (file,) if file else _WEIGHTS
        # OpenAI's weights need QuickGELU. Under the plain name, open_clip only warns and goes on with GELU.
        if published.get("quick_gelu"):
            config |= {"quick_gelu": True}
        return cls(
            name, architecture, config, published, Checkpoint.find(repository, None, revision, markers=files), files
        )

    def record(self) -> dict[str, Any]:
        revision = self.checkpoint.revision if self.checkpoint else ""
        return {"model": self.name, "revision": revision, "quick_gelu": bool(self.config.get("quick_gelu"))}

    def _address(self) -> str:
        if self.architecture or not self.checkpoint:
            return self.architecture or ""
        return f"local-dir:{os.path.dirname(self.checkpoint.file(_CONFIG) or '')}"

    def tokenizer(self) -> Any:
        import open_clip

        address, arguments = self._address(), {}
        repository = self.config.get("text_cfg", {}).get("hf_tokenizer_name")
        is_a_folder = self.checkpoint and not self.architecture and self.checkpoint.is_local
        if repository and not is_a_folder:  # a folder holds its tokenizer itself
            vocabulary = Checkpoint.find(repository, None, None, markers=("tokenizer_config.json", *VOCABULARIES))
            fetch_tokenizer_files(vocabulary, may_have_own_code=True)
            address, arguments = self.architecture or self.name.removeprefix(PREFIX), dict(vocabulary.arguments)
        with loading(self.name):
            return open_clip.get_tokenizer(address, **arguments)

    def load(self) -> Any:
        import open_clip

        assert self.checkpoint
        weights: object = self.checkpoint.model
        if not os.path.isfile(self.checkpoint.model):
            weights = next(filter(None, map(self.checkpoint.file, self.files)), None)
        if not weights:  # open_clip would go on with random ones
            raise UsageError(f"{self.name} has no {self.files[0]}; name a complete checkpoint")
        with loading(self.name):
            model = open_clip.create_model(
                self._address(),
                str(weights) if self.architecture else None,
                force_quick_gelu=bool(self.config.get("quick_gelu")),
                require_pretrained=True,
            )
        return model.eval().requires_grad_(False)
