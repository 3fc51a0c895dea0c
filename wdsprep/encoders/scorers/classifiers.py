"""Image classifiers of transformers and timm. The score is that of one class."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image

from wdsprep.encoders import layers
from wdsprep.encoders.checkpoint import Checkpoint, loading
from wdsprep.encoders.scorers import Output, ScorerSpec
from wdsprep.encoders.scorers.labels import find_class
from wdsprep.encoders.scorers.scorer import OwnProcessor, Scorer, ScorerNet
from wdsprep.errors import UsageError
from wdsprep.media.images.spec import View


class Classifier(Scorer):
    def choose_class(self, labels: Sequence[str], usual: Output) -> None:
        if not labels:
            raise self.refusal("has no head that classifies, so it gives no score", "model")
        self._output = self.spec.output or usual
        if self._output == "cosine":
            raise self.refusal("is a classifier, and only CLIP and SigLIP give a cosine", "output")
        if self._output == "softmax" and len(labels) == 1:
            raise self.refusal("has one output, whose softmax is always 1", "output")
        self._class = find_class(self.spec.label, labels, str(self.spec.model), self.name)
        self.settings = {"output": self._output, "label": labels[self._class], "class": self._class}

    @abstractmethod
    def logits(self, model: Any, pixels: torch.Tensor) -> torch.Tensor: ...

    def scores(self, net: Any, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        values = net.call(self.logits, tensors[self.pixels_tensor])
        if self._output == "softmax":
            values = values.softmax(1)
        elif self._output == "sigmoid":
            values = values.sigmoid()
        return values[:, self._class, None]


def _as_its_pipeline(config: Any) -> Output:
    if config.problem_type == "regression":
        return "logit"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


class TransformersClassifier(Classifier):
    def __init__(self, name: str, spec: ScorerSpec, view: View, checkpoint: Checkpoint) -> None:
        super().__init__(name, spec, view)
        self._checkpoint, self.model = checkpoint, checkpoint.record()
        config = layers.load_config(checkpoint, spec.trust_remote_code)
        labels = [str(config.id2label.get(number, number)) for number in range(config.num_labels)]
        self.choose_class(labels, _as_its_pipeline(config))
        self._processor = OwnProcessor(checkpoint, spec.trust_remote_code)

    def preprocess(self, picture: Image.Image) -> torch.Tensor:
        return self._processor(picture)

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        kind, trusted = "AutoModelForImageClassification", self.spec.trust_remote_code
        model = layers.load_pretrained(kind, self._checkpoint, torch.float32, trust_remote_code=trusted)
        return ScorerNet(model, device, dtype)

    def logits(self, model: Any, pixels: torch.Tensor) -> torch.Tensor:
        return model(pixel_values=pixels).logits


def _timm_labels(config: Mapping[str, Any]) -> list[str]:
    """Those that the checkpoint states. timm takes any other head of ImageNet's size for ImageNet's."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    stated = {**config["pretrained_cfg"], **config}
    if names := stated.get("label_names"):
        return list(map(str, names))
    count = stated.get("num_classes", 0)
    if subset := infer_imagenet_subset({"num_classes": count}):
        imagenet = ImageNetInfo(subset)
        return [imagenet.index_to_description(number, detailed=False) for number in range(count)]
    return list(map(str, range(count)))


class TimmClassifier(Classifier):
    def __init__(self, name: str, spec: ScorerSpec, view: View, checkpoint: Checkpoint) -> None:
        from timm.data import create_transform, resolve_data_config

        super().__init__(name, spec, view)
        self._checkpoint, self.model = checkpoint, checkpoint.record() | {"model": spec.model}
        config = checkpoint.json()
        if "pretrained_cfg" not in config:
            raise self.refusal("has no config.json of timm's, which says how it wants its pixels", "model")
        with loading(checkpoint.model):
            labels = _timm_labels(config)
            self._transform = create_transform(**resolve_data_config(pretrained_cfg=config["pretrained_cfg"]))
        self.choose_class(labels, "sigmoid" if len(labels) == 1 else "softmax")

    def preprocess(self, picture: Image.Image) -> torch.Tensor:
        return self._transform(picture)

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        import timm

        weights = self._checkpoint.file("model.safetensors") or self._checkpoint.file("pytorch_model.bin")
        if not weights:
            raise UsageError(f"{self.spec.model} has no model.safetensors; name a complete checkpoint")
        with loading(self._checkpoint.model):
            model = timm.create_model(f"local-dir:{weights.parent}", pretrained=True)
        return ScorerNet(model.eval().requires_grad_(False), device, dtype)

    def logits(self, model: Any, pixels: torch.Tensor) -> torch.Tensor:
        return model(pixels)
