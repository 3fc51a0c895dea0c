"""The ways in which a user names a model: a repository at a revision, a folder, or a single file with its base."""

import os
import re


def split_revision(model: str) -> tuple[str, str | None]:
    """A pipeline on the Hub may be named as OWNER/NAME@REVISION."""
    if model.startswith(("/", ".", "~")):
        return model, None
    name, _, revision = model.partition("@")
    return name, revision or None


def split_file(model: str) -> tuple[str | None, str | None]:
    """The two halves of FILE or FILE@BASE, which name a single file of weights. For any other model, both are None."""
    ends = [len(model), *(sign.start() for sign in re.finditer("@", model))]
    for end in ends:
        if os.path.isfile(path := os.path.expanduser(model[:end])):
            return path, model[end + 1 :] or None
    return None, None


def absolute_name(model: str) -> str:
    """A stored recipe must name the same folder from any working directory."""
    path, base = split_file(model)
    if path and base:
        return f"{os.path.abspath(path)}@{absolute_name(base)}"
    library = next((prefix for prefix in ("timm:", "open_clip:") if model.startswith(prefix)), "")
    architecture, slash, _ = model.removeprefix(library).partition("/")
    for prefix in (library, library + architecture + slash) if library else ("",):
        if os.path.exists(path := os.path.expanduser(model.removeprefix(prefix))):
            return prefix + os.path.abspath(path)
    return model


def is_a_missing_path(model: str) -> bool:
    looks_like_a_path = model.startswith(("/", ".", "~")) or re.search(r"\.(safetensors|ckpt)(@|$)", model)
    return bool(looks_like_a_path) and not os.path.exists(model)
