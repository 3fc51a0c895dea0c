"""Tells from a model's name and config which kind of scorer it is."""

from wdsprep.encoders import openclip
from wdsprep.encoders.checkpoint import Checkpoint
from wdsprep.encoders.scorers import ScorerSpec
from wdsprep.encoders.scorers.classifiers import TimmClassifier, TransformersClassifier
from wdsprep.encoders.scorers.fit import OpenClipFit, TransformersFit
from wdsprep.encoders.scorers.scorer import Scorer
from wdsprep.encoders.tokens import without_mark
from wdsprep.encoders.vision import from_timm
from wdsprep.errors import UsageError
from wdsprep.media.images.spec import View


def scorer_for(name: str, spec: ScorerSpec, view: View, pinned: str | None) -> Scorer:
    model, revision = str(spec.model), without_mark(pinned) if pinned else spec.revision
    if model.startswith(openclip.PREFIX):
        return OpenClipFit(name, spec, view, pinned)
    if model.startswith(from_timm.PREFIX):
        return TimmClassifier(name, spec, view, from_timm.find_published(model, revision))
    checkpoint = Checkpoint.find(model, spec.subfolder, revision)
    config = checkpoint.json()
    if "architecture" in config and "model_type" not in config:
        return TimmClassifier(name, spec, view, checkpoint)
    kind = str((config.get("architectures") or [config.get("model_type", "model of no known kind")])[0])
    if "ForImageClassification" in kind or "AutoModelForImageClassification" in config.get("auto_map", ()):
        return TransformersClassifier(name, spec, view, checkpoint)
    if config.get("model_type") in TransformersFit.MODEL_TYPES:
        return TransformersFit(name, spec, view, pinned)
    raise UsageError(
        f"{model} is a {kind}, which gives no score. For scorers.{name}, name an image classifier, or a whole CLIP "
        f"or SigLIP. For any other model, write a plug-in and name it in scorers.{name}.use"
    )
