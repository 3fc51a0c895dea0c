"""A pipeline whose text encoders have no weights. It shows what the pipeline does with a caption, at little cost."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from PIL import Image

from wdsprep.encoders.base import TokenCount
from wdsprep.encoders.prompt.cuts import plain_tokenizer
from wdsprep.encoders.prompt.feeding import Fed, is_causal, rows_fed_to
from wdsprep.encoders.prompt.index import Part
from wdsprep.encoders.prompt.outline import Outline
from wdsprep.encoders.prompt.pipeline import TextPipeline

Assemble = Callable[[Mapping[str, torch.nn.Module], torch.device], TextPipeline]  # from its text encoders
_BLANK_SIDE = 56


class WeightlessPipeline:
    def __init__(self, parts: Sequence[Part], configs: Mapping[str, Any], assemble: Assemble) -> None:
        self._outline = Outline()
        self.encoders = {x.name: self._outline.encoder(x, configs[x.name]) for x in parts if x.is_encoder}
        self._pipeline = assemble(self.encoders, torch.device("cpu"))
        self.token_mark = self._pipeline.token_mark

    @torch.inference_mode()
    def __call__(self, captions: list[str]) -> dict[str, torch.Tensor]:
        """The results have their true shapes, and no meaning."""
        editing = self._pipeline.family.editing
        if not (editing and self._pipeline.sees_pictures):
            return self._pipeline(captions)
        side = editing.text_side or _BLANK_SIDE
        return self._pipeline(captions, [[Image.new("RGB", (side, side))] for _ in captions])

    def digest_of_tokens(self) -> str:
        """Of all that its text encoders have been fed so far."""
        return self._outline.tokens.hexdigest()

    def fed_to_language_model(self, encoder: str, captions: list[str]) -> list[Fed]:
        """Nothing, unless this text encoder is a causal language model."""
        if not is_causal(self.encoders[encoder]):
            return []
        return rows_fed_to(self.encoders[encoder], lambda: self(captions))

    def count_cuts(self, captions: list[str]) -> dict[str, int]:
        """By text encoder: of how many of these it gets less than the whole."""
        self(captions)
        seen = {encoder: [count.is_cut for count in counts] for encoder, counts in self._pipeline.cuts.items()}
        for encoder, cuts in seen.items():
            if any(cuts) and len(cuts) != len(captions):  # its tokenizer is not called once for each caption
                seen[encoder] = [self.cuts(caption, encoder) for caption in captions]
        return {encoder: sum(cuts) for encoder, cuts in seen.items()}

    def cuts(self, caption: str, encoder: str) -> bool:
        """Whether this text encoder gets less than the whole caption."""
        self([caption])
        return any(count.is_cut for count in self._pipeline.cuts[encoder])

    @property
    def last_counts(self) -> dict[str, list[TokenCount]]:
        """By text encoder. A template that the pipeline drops from the states again is not counted."""
        most, counts = self._pipeline.settings.get("max_sequence_length"), {}
        for encoder, own in self._pipeline.cuts.items():
            is_templated = most and own and is_causal(self.encoders[encoder])
            template = max(0, (own[0].limit or 0) - (most or 0)) if is_templated else 0
            counts[encoder] = [TokenCount(max(0, x.length - template), (x.limit or 0) - template) for x in own]
        return counts

    def _count_alone(self, caption: str, encoder: str) -> TokenCount:
        """HunyuanImage's second tokenizer gets only the words that a caption quotes, if there are any."""
        self([caption])
        return max(self.last_counts[encoder], default=TokenCount(0))

    def _count_plainly(self, captions: list[str]) -> dict[str, list[TokenCount]]:
        """For a pipeline that never cuts, so that watching its tokenizers shows nothing."""
        tokenizers = {encoder: plain_tokenizer(x) for encoder, x in self._pipeline.tokenizers.items()}
        return {encoder: [TokenCount(len(x.encode(text))) for text in captions] for encoder, x in tokenizers.items()}

    def count_tokens(self, captions: list[str]) -> dict[str, list[TokenCount]]:
        if self._pipeline.sees_pictures:
            return self._count_plainly(captions)
        self(captions)
        if not any((counts := self.last_counts).values()):
            return self._count_plainly(captions)
        for encoder, own in counts.items():
            if len(own) != len(captions):
                counts[encoder] = [self._count_alone(caption, encoder) for caption in captions]
        return counts
