"""`source.caption_template`. It is plain substitution, so nothing in a value is ever taken for a field."""

import re
from collections.abc import Mapping
from typing import Any

_MARK = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def check_template(template: Any) -> str:
    if not isinstance(template, str):
        raise ValueError('put it in quotes, as in "{caption}, by sks"')
    if re.search("[{}]", _MARK.sub("", template)):
        raise ValueError("write a field as {NAME}, and a brace that is meant as text twice")
    return template


def template_fields(template: str | None) -> list[str]:
    return [name for name in _MARK.findall(template or "") if name]


def fill_template(template: str, values: Mapping[str, str]) -> str:
    return _MARK.sub(lambda mark: values[mark[1]] if mark[1] else mark[0][0], template)
