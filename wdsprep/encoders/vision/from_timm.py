"""Vision transformers through timm.

timm:NAME                   one of its published models, such as vit_base_patch14_dinov2.lvd142m
timm:ARCH/FILE              a local checkpoint, also as MoCo v3, MAE, DINO and I-JEPA publish theirs
timm:hf-hub:OWNER/NAME and timm:FOLDER, which hold timm's config.json
"""

import contextlib
import os
from typing import Any

import torch

from wdsprep.encoders import layers
from wdsprep.encoders.checkpoint import Checkpoint, check_complete, loading
from wdsprep.encoders.vision import VisionSpec
from wdsprep.encoders.vision.backbone import Backbone, Features
from wdsprep.errors import UsageError

PREFIX = "timm:"
_WRAPPERS = ("state_dict", "model", "teacher", "encoder")
_KEY_PREFIXES = ("module.", "base_encoder.", "backbone.")


def _read_weights(path: str) -> dict[str, torch.Tensor]:
    from safetensors.torch import load_file

    state: Any = load_file(path) if path.endswith(".safetensors") else torch.load(path, "cpu", weights_only=True)
    state = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), dict)), state)
    for prefix in _KEY_PREFIXES:
        state = {key.removeprefix(prefix): value for key, value in state.items()}
    return state


def _needs_quick_gelu(architecture: str, stated: dict[str, Any]) -> bool:
    """OpenAI's and MetaCLIP's weights do. timm only says so in a note, and runs them with GELU."""
    import timm

    with contextlib.suppress(RuntimeError):  # timm knows no such tag
        published = timm.models.get_pretrained_cfg(f"{architecture}.{stated.get('tag')}")
        return "quickgelu" not in architecture and "QuickGELU" in str(published and published.notes)
    return False


def find_published(model: str, revision: str | None) -> Checkpoint:
    """One that comes with timm's config.json."""
    import timm

    name = model.removeprefix(PREFIX)
    if not name.startswith("hf-hub:") and not os.path.isdir(name):
        with loading(model):
            published = timm.models.get_pretrained_cfg(name, allow_unregistered=False)
        if not published.hf_hub_id:
            raise UsageError(
                f"{model} is not on the Hub; download {published.url or 'its weights'}, name the file as "
                f"timm:{name.partition('.')[0]}/FILE, and set its family"
            )
        name = published.hf_hub_id
    return Checkpoint.find(name.removeprefix("hf-hub:"), None, revision)


def run_timm(net: Any, x: torch.Tensor, projected: bool) -> Features:
    with layers.input_of(net.norm) as before:
        tokens = net.forward_features(x)
    return Features(before[0], tokens, net.forward_head(tokens, pre_logits=not projected))


class TimmBackbone(Backbone):
    def __init__(self, spec: VisionSpec, pinned: str | None) -> None:
        self.spec, self.family = spec, spec.family
        name = spec.model.removeprefix(PREFIX)
        self.architecture, _, path = name.partition("/")
        self.arguments: dict[str, Any] = {"num_classes": 0}
        if os.path.isfile(path) and not os.path.isdir(name):
            if not spec.family:
                raise UsageError(
                    f"a bare checkpoint does not say how it wants its pixels; set the family of {spec.model}"
                )
            self.checkpoint = Checkpoint.find(os.path.abspath(path), None, None)
        else:
            self.checkpoint = find_published(spec.model, pinned or spec.revision)
            with loading(spec.model):
                config = self.checkpoint.json()
                self.architecture, stated = config["architecture"], config["pretrained_cfg"]
                self.colors = tuple(stated["mean"]), tuple(stated["std"])
            self.arguments = config.get("model_args", {}) | {
                k: config[k] for k in ("num_classes", "global_pool") if k in config
            }
            self.quick_gelu = "act_layer" not in spec.timm_arguments and _needs_quick_gelu(self.architecture, stated)
            if self.quick_gelu:
                self.arguments["act_layer"] = "quick_gelu"
        self.record = self.checkpoint.record() | {"model": spec.model}
        with torch.device("meta"):
            model = self._build()
        if type(model).__name__ != "VisionTransformer":
            raise UsageError(f"{spec.model} is a {type(model).__name__}; timm models must be a VisionTransformer")
        self.patch, self.own_size = model.patch_embed.patch_size[0], model.patch_embed.img_size[0]
        self.width, self.prefix, self.has_class_token = model.embed_dim, model.num_prefix_tokens, model.has_class_token
        self.projection = model.num_classes

    def _build(self) -> Any:
        import timm

        with loading(self.spec.model):
            arguments = self.arguments | {"dynamic_img_size": True} | self.spec.timm_arguments
            return timm.create_model(self.architecture, pretrained=False, **arguments)

    def load(self, projected: bool) -> torch.nn.Module:
        from timm.models.vision_transformer import checkpoint_filter_fn

        model, single = self._build(), os.path.isfile(self.checkpoint.model)
        files = map(self.checkpoint.file, ("model.safetensors", "pytorch_model.bin"))
        path = self.checkpoint.model if single else next(filter(None, files), None)
        if not path:
            raise UsageError(f"{self.spec.model} has no model.safetensors; name a complete checkpoint")
        with loading(self.spec.model):
            report = model.load_state_dict(checkpoint_filter_fn(_read_weights(str(path)), model), strict=False)
        check_complete(self.spec.model, report.missing_keys)
        if unused := [key for key in report.unexpected_keys if key.startswith(("blocks.", "reg", "norm_pre."))]:
            raise UsageError(f"{self.spec.model} has weights that its architecture lacks, such as {unused[0]}")
        return model.eval().requires_grad_(False)

    def run(self, net: Any, x: torch.Tensor, projected: bool) -> Features:
        return run_timm(net, x, projected)
