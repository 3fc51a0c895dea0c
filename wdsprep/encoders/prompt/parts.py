"""A pipeline's text encoders and tokenizers: where they are, and at which revision."""

import dataclasses
import hashlib
import inspect
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from wdsprep.encoders.checkpoint import MODEL_FILES, Checkpoint, loading
from wdsprep.encoders.model_names import split_file
from wdsprep.encoders.prompt.index import Part, PipelineIndex
from wdsprep.encoders.prompt.single_file import prefix_of
from wdsprep.encoders.tokenizer_files import fetch_processor_files, fetch_tokenizer_files
from wdsprep.errors import UsageError

_TEXT_PART = re.compile(r"(text_encoder|tokenizer|processor)(_\d+)?")
_SUFFIXES = (*MODEL_FILES, ".jinja")  # a chat template decides what the encoder is fed


def pipeline_class(index: PipelineIndex) -> Any:
    import diffusers

    diffusers.utils.logging.set_verbosity_error()  # it would print the end of every caption that it cuts
    logging.getLogger("bs4").setLevel(logging.ERROR)  # and this a line for every empty one
    with loading(index.root.model):
        kind = getattr(diffusers, index.kind.replace("Text2Img", ""), None)
    if not kind:
        raise UsageError(f"diffusers {diffusers.__version__} has no {index.kind}; run pip install -U diffusers")
    return kind


def _markers(part: str) -> list[str]:
    return ["config.json"] if part.startswith("text_encoder") else ["tokenizer_config.json"]


def _find(model: str, subfolders: list[str], part: str, revision: str | None) -> Checkpoint:
    return Checkpoint.find(model, None, revision, subfolders, _markers(part), _SUFFIXES)


def _own_part(index: PipelineIndex, name: str) -> Checkpoint | None:
    """None if the pipeline lacks it. A single file has the weights, and its base has the configs and the tokenizers."""
    own = index.folder(name)
    if not (index.class_of(name) and own.file(_markers(name)[0])):
        return None
    if not (own.weights and name.startswith("text_encoder")):
        return _find(own.model, [own.subfolder], name, own.revision)
    if not prefix_of(own.weights, index.kind, name):
        raise UsageError(
            f"{own.weights} does not hold its {name}; name a file, a folder or a repository that does, as in "
            f"--set prompt.parts.{name}={own.model}"
        )
    return _in_file(own.weights, index, name)


def _in_file(path: str, index: PipelineIndex, name: str) -> Checkpoint:
    """A text encoder whose weights are in this file, and whose config is the pipeline's."""
    own = index.folder(name)
    if not (name.startswith("text_encoder") and own.file("config.json")):
        raise UsageError(
            f"a file can only stand in for the weights of a text encoder whose config.json the pipeline has; name a "
            f"folder or a repository with --set prompt.parts.{name}=MODEL"
        )
    return Checkpoint.find_base(path, own.model, None, own.revision, [own.subfolder], "config.json")


def _other_part(model: str, index: PipelineIndex, name: str, pin: str | None) -> Checkpoint:
    path, base = split_file(model)
    if path and base and name.startswith("text_encoder"):
        return Checkpoint.find_base(path, base, None, pin, ["", name], "config.json")
    if path:
        return _in_file(path, index, name)
    return _find(model, ["", name], name, pin)


def _declared_class(index: PipelineIndex, part: str) -> tuple[str, str]:
    """For a part that the pipeline was saved without, the class that the pipeline's constructor asks for."""
    if stated := index.class_of(part):
        return stated
    if not part.startswith("text_encoder"):
        return "transformers", "AutoTokenizer"
    return "transformers", inspect.signature(pipeline_class(index)).parameters[part].annotation.__name__


def find_parts(
    index: PipelineIndex, replaced: Mapping[str, str], pins: list[str], sees_picture: bool = False
) -> tuple[list[Part], str]:
    """The parts, and one revision for them all: the pipeline's, then that of each part from elsewhere.

    `pins` holds the latter from an earlier run.
    """
    names = list(filter(_TEXT_PART.fullmatch, inspect.signature(pipeline_class(index)).parameters))
    if unknown := sorted(replaced.keys() - set(names)):
        raise UsageError(f"prompt.parts names {unknown[0]}, but the text parts of {index.kind} are {', '.join(names)}")
    parts, own_revisions, other_revisions = [], [index.root.revision], list[str]()
    for name in names:
        if name not in replaced and (own := _own_part(index, name)):
            checkpoint = own
            own_revisions.append(checkpoint.revision)
        elif elsewhere := replaced.get(name) or index.family.parts.get(name):
            checkpoint = _other_part(elsewhere, index, name, dict(enumerate(pins)).get(len(other_revisions)))
            other_revisions.append(checkpoint.pin)
        elif name.endswith("_3") and index.family.recipe == "sd3" and not index.class_of(name):
            continue  # SD3 may do without its T5
        else:
            raise UsageError(
                f"{index.root.model} lacks its {name}, or it is not in the cache; say where it is with "
                f"--set prompt.parts.{name}=MODEL"
            )
        prefix = checkpoint.weights and prefix_of(checkpoint.weights, index.kind, name)
        parts.append(Part(name, *_declared_class(index, name), checkpoint, sees_picture, prefix or ""))
        if not parts[-1].is_encoder:
            fetch_tokenizer_files(checkpoint)
        if "Processor" in parts[-1].class_name:
            fetch_processor_files(checkpoint)
    revision = index.root.revision
    if index.root.is_local:
        revision = f"sha256:{hashlib.sha256(' '.join(own_revisions).encode()).hexdigest()}"
    return parts, "+".join([dataclasses.replace(index.root, revision=revision).pin, *other_revisions])


def load_tokenizer(part: Part) -> Any:
    """Or a processor, which holds one."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive a fork
    kind, checkpoint = part.find_class(), part.checkpoint
    with loading(checkpoint.model):
        return kind.from_pretrained(checkpoint.model, **checkpoint.arguments)
