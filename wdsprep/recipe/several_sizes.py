"""`image.size: 512,768,1024` is a shorthand for the smallest of them as the main image, and a view for each other."""

import math
from typing import Any

from pydantic import TypeAdapter, ValidationError

from wdsprep.errors import UsageError
from wdsprep.media.images.spec import SizeField
from wdsprep.media.images.views import follows_main_size
from wdsprep.records import Size


def _parse(text: str) -> list[Size]:
    try:
        sizes = TypeAdapter(list[SizeField]).validate_python(text.split(","))
    except ValidationError:
        raise UsageError(
            f"--size {text}: write several sizes as 512,768,1024, and a width and height as 640x384"
        ) from None
    if len(set(sizes)) < len(sizes):
        raise UsageError(f"--size {text} has one size twice; name each once")
    return sorted(sizes, key=math.prod)


def _names(count: int) -> list[str]:
    """Such as mid, mid2 and hi."""
    return [*("mid" if number == 1 else f"mid{number}" for number in range(1, count)), "hi"]


def expand_sizes(fields: dict[str, Any]) -> None:
    """A mask or a control that is cut as the main image is gets a view of each size too, such as `hi_mask`."""
    image, views = fields.get("image"), fields.get("views")
    if not (isinstance(image, dict) and isinstance(image.get("size"), str) and "," in image["size"]):
        return
    main, *others = _parse(image["size"])
    views = {name: view for name, view in views.items() if isinstance(view, dict)} if isinstance(views, dict) else {}
    followers = {name: view for name, view in views.items() if follows_main_size(view)}
    added = {}
    for name, size in zip(_names(len(others)), others, strict=True):
        if views.get(name, {}).get("file") or name in followers:
            raise UsageError(f"--size {image['size']} makes a view called {name}, and the recipe has one; rename that")
        added[name] = views.get(name, {}) | {"size": size}
        for own, view in followers.items():
            added[f"{name}_{own}"] = view | views.get(f"{name}_{own}", {}) | {"size": size}
    stated = fields["views"] if isinstance(fields.get("views"), dict) else {}
    fields["image"], fields["views"] = image | {"size": main}, stated | added
