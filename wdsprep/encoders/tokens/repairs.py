"""How to tell that a tokenizer needs a repair, and how to make it. `make test-truth` holds each to transformers 4."""

import functools
import json
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import ftfy
from tokenizers import Regex, models, normalizers, pre_tokenizers
from transformers import CLIPTokenizer, T5Tokenizer

from wdsprep.encoders.tokens import Repair

_WIDE_EXCLAMATION_MARK = "\uff01"
_UMT5_UNKNOWN = 3  # T5 has its unknown token at 2, where UMT5 has <s>


@functools.lru_cache(maxsize=1024)  # a pipeline tokenises each caption several times
def _cleaned(caption: str, added_tokens: tuple[str, ...]) -> str:
    """Added tokens are found first, and only the text between them is cleaned.

    SD 2 and SDXL make "!" one of them, as their padding. A "!" that comes of the cleaning must stay plain text, so it
    travels as a wide one, which the tokenizer narrows after it has looked for added tokens.
    """
    if caption.isascii() and caption.isprintable() and "&" not in caption:
        return caption
    pieces = re.split(f"({'|'.join(map(re.escape, added_tokens))})", caption)
    pieces[::2] = [ftfy.fix_text(text).lower().replace("!", _WIDE_EXCLAMATION_MARK) for text in pieces[::2]]
    return "".join(pieces)


class CleaningCLIPTokenizer(CLIPTokenizer):
    """Straightens quotes, splits ligatures, narrows wide letters, and undoes HTML escapes and wrong encodings."""

    def __call__(self, text: str | list[str], *arguments: Any, **options: Any) -> Any:
        added_tokens = tuple(sorted(self.get_added_vocab(), key=len, reverse=True))
        if isinstance(text, str):
            return super().__call__(_cleaned(text, added_tokens), *arguments, **options)
        return super().__call__([_cleaned(caption, added_tokens) for caption in text], *arguments, **options)


def _is_clips(tokenizer: Any) -> bool:
    return isinstance(tokenizer, CLIPTokenizer)


def _clean_for_clip(tokenizer: Any) -> None:
    tokenizer.__class__ = CleaningCLIPTokenizer
    steps = [normalizers.Replace(_WIDE_EXCLAMATION_MARK, "!"), normalizers.Lowercase()]
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)


def _is_umt5s(tokenizer: Any) -> bool:
    return isinstance(tokenizer, T5Tokenizer) and tokenizer.unk_token_id == _UMT5_UNKNOWN


def _restore_umt5(tokenizer: Any) -> None:
    """transformers 5 keeps only the vocabulary of UMT5's tokenizer.json, and puts T5's rules around it.

    UMT5's own are set here and not read from that file, because a file that transformers 5 has saved has lost them.
    """
    backend = tokenizer.backend_tokenizer
    vocabulary = [tuple(entry) for entry in json.loads(backend.to_str())["model"]["vocab"]]
    backend.model = models.Unigram(vocabulary, unk_id=_UMT5_UNKNOWN, byte_fallback=False)
    backend.normalizer = normalizers.Replace(Regex(" {2,}"), " ")
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always")


def _has_lost_its_side(tokenizer: Any) -> bool:
    """Mistral's config names no side. Its class pads on the left, but transformers 5 loads it as another class."""
    return tokenizer.padding_side == "right" and "padding_side" not in tokenizer.init_kwargs


def _pad_on_the_left(tokenizer: Any) -> None:
    tokenizer.padding_side = "left"


_REPAIRS: dict[Repair, tuple[Callable[[Any], bool], Callable[[Any], None]]] = {
    Repair.CLIP_CLEANING: (_is_clips, _clean_for_clip),
    Repair.UMT5_RULES: (_is_umt5s, _restore_umt5),
    Repair.LEFT_PADDING: (_has_lost_its_side, _pad_on_the_left),
}


def repair_tokenizers(tokenizers: Iterable[Any], chosen: Collection[Repair]) -> str:
    """Changes, in place, those that need one of the chosen repairs. Gives the mark for the revision, or nothing."""
    made = set()
    for holder in tokenizers:
        tokenizer = getattr(holder, "tokenizer", holder)  # a processor holds one
        for repair in chosen:
            is_needed, make = _REPAIRS[repair]
            if is_needed(tokenizer):
                make(tokenizer)
                made.add(repair)
    return f"+tokens:{','.join(sorted(made))}" if made else ""
