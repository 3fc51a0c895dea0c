"""COCO's captions JSON: `images`, and `annotations` that give each of them several captions."""

import random
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from wdsprep.errors import UsageError
from wdsprep.sources.base import Context
from wdsprep.storage.streams.compression import read_whole
from wdsprep.text import Decoder, glimpse, parse_json, unfenced

Record = tuple[dict[str, Any], list[str]]  # an image, and its captions


def is_coco(head: bytes) -> bool:
    text = unfenced(glimpse(head)).lstrip()
    is_one_object = text.startswith("{") and not re.match(r"\{.*\}\s*\n\s*\{", text)
    return is_one_object and bool(re.search(r'"(images|annotations|info|licenses)"\s*:', text))


def records(name: str, data: bytes, context: Context) -> list[Record]:
    """In the order in which the annotations first name the images."""
    try:
        document = parse_json(unfenced(Decoder(context.spec.encoding).decode(data, name)), context.limits.json_depth)
        images = {str(image["id"]): image for image in document["images"]}
        captions: dict[str, list[str]] = {}
        for annotation in document["annotations"]:
            caption = annotation["caption"]
            captions.setdefault(str(annotation["image_id"]), []).append("" if caption is None else str(caption))
    except ValueError as error:
        raise UsageError(f"{name} is not valid JSON: {error}") from None
    except (KeyError, TypeError) as error:
        raise UsageError(
            f"{name} is not a COCO captions file ({error!r}): it needs `images` with an id each, "
            "and `annotations` with image_id and caption"
        ) from None
    found = [(images.get(number, {"id": number}), texts) for number, texts in captions.items()]
    if context.spec.coco.shuffle is not None:
        random.Random(context.spec.coco.shuffle).shuffle(found)
    return found + [(image, []) for number, image in images.items() if number not in captions]


def rows(handle: BinaryIO, name: str, context: Context) -> Iterator[dict[str, Any]]:
    """As a table among the images."""
    for image, captions in records(name, read_whole(handle, name, context.limits), context):
        if context.spec.coco.captions == "all":
            yield from (image | {"caption": caption, "captions": captions} for caption in captions)
        elif captions:
            yield image | {"captions": captions}
