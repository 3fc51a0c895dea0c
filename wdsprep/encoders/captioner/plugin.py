"""A captioner of the user's own."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from wdsprep.encoders.captioner import CaptionerSpec
from wdsprep.encoders.captioner.answers import Answer, Fault, Question, judged
from wdsprep.encoders.captioner.base import Captioner
from wdsprep.plugins import Plugin
from wdsprep.text import first_few


class PluginCaptioner(Captioner):
    def __init__(self, spec: CaptionerSpec, device: torch.device, batch: int) -> None:
        self._plugin, self._sees_several, self._device = Plugin.find(spec.use or ""), len(spec.view) > 1, device
        self.batch_size, self.description = batch, f"{device.type}, batch {batch}"
        factory, options = self._plugin.load(), dict[str, Any](copy.deepcopy(spec.options))
        try:
            if "device" in inspect.signature(factory).parameters:
                options.setdefault("device", device)
            self._write = factory(**options)
            if isinstance(self._write, torch.nn.Module):
                self._write.to(device).eval()
        except (Exception, SystemExit) as error:
            raise self._plugin.failure(error, f"to make its captioner from the options {spec.options}") from error
        if not callable(self._write):
            raise self._plugin.breach(factory, "must return a function that takes `images` and `prompts`")

    def _pictures(self, question: Question) -> Image.Image | list[Image.Image]:
        images = [Image.fromarray(pixels) for pixels in question.pictures]
        return images if self._sees_several or len(images) > 1 else images[0]

    def answer(self, questions: Sequence[Question], attempt: int) -> list[Answer]:
        if self._device.type == "cuda":  # a new thread's device is the first GPU
            torch.cuda.set_device(self._device)
        try:
            with torch.inference_mode():
                texts = self._write(list(map(self._pictures, questions)), [x.prompt for x in questions])
        except (Exception, SystemExit) as error:
            raise self._plugin.failure(error, f"on {first_few([x.name for x in questions])}") from error
        has_one_for_each = isinstance(texts, list | tuple) and len(texts) == len(questions)
        if not (has_one_for_each and all(isinstance(text, str | None) for text in texts)):
            raise self._plugin.breach(
                self._write,
                f"returns {repr(texts)[:100]} for {len(questions)} images; return a list with a text or None for each",
            )
        return [Answer(fault=Fault.REFUSED) if text is None else judged(text) for text in texts]
