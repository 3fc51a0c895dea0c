"""No pipeline reports that it has cut a caption, so its tokenizers are watched."""

from typing import Any

from wdsprep.encoders.base import TokenCount


def plain_tokenizer(tokenizer: Any) -> Any:
    return getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one


def watch_for_cuts(tokenizer: Any) -> list[TokenCount]:
    """Gives a list that grows with each text that the tokenizer may cut."""
    counts: list[TokenCount] = []
    tokenizer = plain_tokenizer(tokenizer)
    tokenize = type(tokenizer).__call__

    def tokenize_and_count(self: Any, text: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("truncation"):
            texts = [text] if isinstance(text, str) else text
            whole = tokenize(self, texts, add_special_tokens=options.get("add_special_tokens", True))["input_ids"]
            limit = options.get("max_length") or self.model_max_length
            counts.extend(TokenCount(len(tokens), limit) for tokens in whole)
        return tokenize(self, text, *arguments, **options)

    # Python looks `__call__` up on the class, so this one tokenizer gets a class of its own.
    tokenizer.__class__ = type(type(tokenizer).__name__, (type(tokenizer),), {"__call__": tokenize_and_count})
    return counts
