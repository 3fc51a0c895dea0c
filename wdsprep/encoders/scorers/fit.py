"""How well a caption fits its picture, according to a CLIP or a SigLIP of transformers or open_clip."""

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import normalize

from wdsprep.encoders import layers
from wdsprep.encoders.base import Inputs, Rows
from wdsprep.encoders.checkpoint import loading
from wdsprep.encoders.scorers import ScorerSpec
from wdsprep.encoders.scorers.scorer import OwnProcessor, Scorer, ScorerNet
from wdsprep.encoders.text import TextSpec
from wdsprep.encoders.text.towers import OpenClipTower, Tower, TransformersTower
from wdsprep.media.images.spec import View


def _text_side(spec: ScorerSpec) -> TextSpec:
    return TextSpec(model=str(spec.model), subfolder=spec.subfolder, revision=spec.revision)


class Fit(Scorer):
    reads_captions = True

    def __init__(self, name: str, spec: ScorerSpec, view: View, tower: Tower, is_siglip: bool) -> None:
        """A SigLIP is trained to judge one pair by itself. A CLIP's probabilities only compare several captions."""
        super().__init__(name, spec, view)
        self._tower, self.model, self._tokens_tensor = tower, tower.record, f"{name}/tokens"
        self._output = spec.output or ("sigmoid" if is_siglip else "cosine")
        if spec.label is not None:
            raise self.refusal("has no classes: it scores how well each sample's caption fits", "label")
        if self._output == "softmax" or (self._output == "sigmoid" and not is_siglip):
            raise self.refusal(f"gives no {self._output} for a single caption", "output")
        self.settings = {"output": self._output}

    def _token_rows(self, captions: list[str]) -> np.ndarray:
        """At the model's full length, since a SigLIP reads its padding."""
        ids = np.full((len(captions), self._tower.traits.length), self._tower.pad_id, np.int64)
        for row, tokens in zip(ids, self._tower.tokenize(captions, ids.shape[1]), strict=True):
            row[: len(tokens)] = tokens
        return ids

    def prepare(self, rows: Rows) -> Inputs:
        inputs = super().prepare(rows)
        inputs.tensors[self._tokens_tensor] = np.stack(list(map(self._token_rows, self.captions_in(rows))), 1)
        return inputs

    @abstractmethod
    def embed_pictures(self, model: Any, pixels: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def embed_captions(self, model: Any, ids: torch.Tensor) -> torch.Tensor: ...

    def scores(self, net: Any, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        pictures, ids = net.call(self.embed_pictures, tensors[self.pixels_tensor]), tensors[self._tokens_tensor]
        captions = net.call(self.embed_captions, ids.flatten(0, 1)).unflatten(0, ids.shape[:2])
        cosines = (normalize(captions, dim=-1) * normalize(pictures, dim=-1)[:, None]).sum(-1)
        if self._output == "cosine":
            return cosines
        logits, bias = cosines * net.model.logit_scale.exp(), getattr(net.model, "logit_bias", None)
        if bias is not None:
            logits = logits + bias
        return logits.sigmoid() if self._output == "sigmoid" else logits


class TransformersFit(Fit):
    MODEL_TYPES = "clip", "siglip"

    def __init__(self, name: str, spec: ScorerSpec, view: View, pinned: str | None) -> None:
        tower = TransformersTower(_text_side(spec), pinned, weights=True)
        super().__init__(name, spec, view, tower, is_siglip=tower.family == "siglip")
        assert tower.checkpoint
        self._checkpoint, self._processor = tower.checkpoint, OwnProcessor(tower.checkpoint, trust_remote_code=False)

    def preprocess(self, picture: Image.Image) -> torch.Tensor:
        return self._processor(picture)

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        return ScorerNet(layers.load_pretrained("AutoModel", self._checkpoint, torch.float32), device, dtype)

    def embed_pictures(self, model: Any, pixels: torch.Tensor) -> torch.Tensor:
        return model.get_image_features(pixel_values=pixels).pooler_output

    def embed_captions(self, model: Any, ids: torch.Tensor) -> torch.Tensor:
        return model.get_text_features(input_ids=ids).pooler_output


class OpenClipFit(Fit):
    def __init__(self, name: str, spec: ScorerSpec, view: View, pinned: str | None) -> None:
        from open_clip.transform import PreprocessCfg, image_transform_v2

        tower = OpenClipTower(_text_side(spec), pinned, weights=True)
        self._source, config = tower.source, tower.source.config
        super().__init__(name, spec, view, tower, is_siglip=config.get("init_logit_bias") is not None)
        known = {field.name for field in dataclasses.fields(PreprocessCfg)}
        stated = {key: value for key, value in self._source.preprocess.items() if key in known and value is not None}
        with loading(str(spec.model)):
            size = config["vision_cfg"].get("image_size", 224)
            self._transform = image_transform_v2(PreprocessCfg(**stated | {"size": size}), is_train=False)

    def preprocess(self, picture: Image.Image) -> torch.Tensor:
        return self._transform(picture)

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        return ScorerNet(self._source.load(), device, dtype)

    def embed_pictures(self, model: Any, pixels: torch.Tensor) -> torch.Tensor:
        return model.encode_image(pixels)

    def embed_captions(self, model: Any, ids: torch.Tensor) -> torch.Tensor:
        return model.encode_text(ids)
