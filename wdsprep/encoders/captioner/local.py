"""A vision-language model of transformers, on this rank's device."""

import contextlib
import copy
import dataclasses
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from wdsprep.encoders import layers
from wdsprep.encoders.base import is_out_of_memory
from wdsprep.encoders.captioner import CaptionerSpec
from wdsprep.encoders.captioner.answers import Answer, Fault, Question, is_looping, judged, without_tokens
from wdsprep.encoders.captioner.base import Captioner, Outage, temperature, trial_question
from wdsprep.encoders.checkpoint import MODEL_FILES, Checkpoint, loading
from wdsprep.encoders.devices import kind_of
from wdsprep.encoders.tokenizer_files import fetch_processor_files, fetch_tokenizer_files
from wdsprep.errors import UsageError, describe

_TOKENS_BETWEEN_LOOKS = 16
_INPUT_BYTES_ON_THE_HOST = 256 * 2**20  # in one call. The activations take about ten times as much.


def find_checkpoint(section: str, spec: CaptionerSpec, pinned: str | None) -> Checkpoint:
    """Reads only its config. Raises UsageError for a model of another kind."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    checkpoint = Checkpoint.find(spec.model or "", None, pinned or spec.revision, suffixes=(*MODEL_FILES, ".jinja"))
    config = checkpoint.json()
    if config.get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return checkpoint
    if "AutoModelForImageTextToText" not in config.get("auto_map", {}):
        raise UsageError(
            f"{spec.model} is a model of the type {config.get('model_type') or 'unknown'}, which transformers does not "
            f"run from pictures to text. For {section}, name one such as Qwen/Qwen3-VL-8B-Instruct, or the server "
            f"that runs it with --set {section}.url=URL"
        )
    if not spec.trust_remote_code:
        raise UsageError(
            f"{spec.model} brings its own code; if you trust it, add --set {section}.trust_remote_code=true"
        )
    return checkpoint


def _load_processor(section: str, spec: CaptionerSpec, checkpoint: Checkpoint) -> Any:
    import transformers

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive a fork
    layers.load_config(checkpoint, spec.trust_remote_code)
    fetch_tokenizer_files(checkpoint, spec.trust_remote_code)
    fetch_processor_files(checkpoint)
    with loading(checkpoint.model):
        processor = transformers.AutoProcessor.from_pretrained(
            checkpoint.model, trust_remote_code=spec.trust_remote_code, **checkpoint.arguments
        )
    if not (getattr(processor, "chat_template", None) and hasattr(processor, "image_processor")):
        raise UsageError(
            f"{spec.model} has no chat template for pictures, so it takes no prompt. Name an instruction-tuned model, "
            f"or run this one in a plug-in with --set {section}.use=FILE.py:NAME"
        )
    known = processor.image_processor.to_dict().keys() | {*processor.image_processor.valid_kwargs.__annotations__}
    for name in sorted(spec.options.keys() - known):
        raise UsageError(f"{section}.options has {name}, and the image processor takes {', '.join(sorted(known))}")
    processor.tokenizer.padding_side = "left"  # so that every answer follows its own prompt
    processor.tokenizer.pad_token = processor.tokenizer.pad_token or processor.tokenizer.eos_token
    return processor


def _load_model(spec: CaptionerSpec, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForImageTextToText

    checkpoint.file("generation_config.json")
    return layers.load_pretrained(
        AutoModelForImageTextToText, checkpoint, dtype, device_map=device, trust_remote_code=spec.trust_remote_code
    )


class LocalCaptioner(Captioner):
    def __init__(
        self, section: str, spec: CaptionerSpec, revision: str, device: torch.device, dtype: torch.dtype, batch: int
    ) -> None:
        self._section, self._spec, self._device, self._dtype = section, spec, device, dtype
        self.batch_size = self._largest_call = batch
        self.description = f"{device.type}, {str(dtype).removeprefix('torch.')}, batch {batch}"
        self.at_once = 1 if kind_of(device).is_slow else 2  # a GPU generates while the next batch is prepared
        self._preparing, self._generating, self._is_closed = threading.Lock(), threading.Lock(), False
        checkpoint = find_checkpoint(section, spec, revision)
        self._processor = _load_processor(section, spec, checkpoint)
        self._decoder = copy.deepcopy(self._processor.tokenizer)  # the other thread changes that one's padding
        self._control_tokens = [x.content for x in self._processor.tokenizer.added_tokens_decoder.values() if x.special]
        try:
            self._model = _load_model(spec, checkpoint, device, dtype)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise self._too_large() from None
        ends = self._model.generation_config.eos_token_id
        if ends is None:
            ends = self._processor.tokenizer.eos_token_id
        self._ends = ends if isinstance(ends, list) else [ends]
        self._check()
        if kind_of(device).is_slow:
            self._largest_call = min(batch, self._most_on_the_host())

    def _most_on_the_host(self) -> int:
        """A host that runs out of memory raises no error, but kills the job. Some models cut a picture into tiles."""
        trial = trial_question(self._spec)
        largest = [np.resize(x, (self._spec.size, self._spec.size, 3)) for x in trial.pictures]
        inputs = self._inputs([dataclasses.replace(trial, pictures=largest)])
        return max(1, _INPUT_BYTES_ON_THE_HOST // sum(x.nbytes for x in inputs.values() if torch.is_tensor(x)))

    def _too_large(self) -> UsageError:
        return UsageError(
            f"{self._spec.model} does not fit on {self._device}, even for one sample. Lower {self._section}.size, name "
            f"a smaller or a quantised model, or let a server run it with --set {self._section}.url=URL"
        )

    def _check(self) -> None:
        try:
            self._generate([trial_question(self._spec)], 0, most_tokens=4)
        except Outage:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise self._too_large() from None
            raise UsageError(f"{self._spec.model} fails on a plain picture: {describe(error)}") from None

    def _conversation(self, question: Question) -> list[dict[str, Any]]:
        def text(words: str) -> dict[str, Any]:
            return {"type": "text", "text": without_tokens(words, self._control_tokens)}

        pictures = [{"type": "image", "image": Image.fromarray(pixels)} for pixels in question.pictures]
        system = [{"role": "system", "content": [text(self._spec.system)]}] if self._spec.system else []
        return [*system, {"role": "user", "content": [*pictures, text(question.prompt)]}]

    def _inputs(self, questions: Sequence[Question]) -> Any:
        with self._preparing:
            return self._processor.apply_chat_template(
                list(map(self._conversation, questions)),
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs={"text_kwargs": {"padding": True}, "images_kwargs": dict(self._spec.options)},
            )

    @contextlib.contextmanager
    def _on_the_device(self, seed: int) -> Iterator[None]:
        """A new thread's device is the first GPU, whichever this rank has."""
        cards = [self._device] if self._device.type == "cuda" else []
        with self._generating, torch.inference_mode():
            if self._is_closed:
                raise Outage("the job is ending")
            for card in cards:
                torch.cuda.set_device(card)
            with torch.random.fork_rng(cards):
                torch.manual_seed(seed)
                yield

    def _text(self, tokens: Sequence[int]) -> str:
        return self._decoder.decode(tokens, skip_special_tokens=True)

    def _must_stop(self, start: int, tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """For each sample. A batch takes as long as its longest answer, so one that loops is ended early."""
        stops = [self._is_closed] * len(tokens)
        if not (self._is_closed or (tokens.shape[1] - start) % _TOKENS_BETWEEN_LOOKS):
            stops = [is_looping(self._text(row)) for row in tokens[:, start:].tolist()]
        return torch.tensor(stops, device=tokens.device)

    def _generate(self, questions: Sequence[Question], attempt: int, most_tokens: int) -> list[Answer]:
        inputs, heat = self._inputs(questions), temperature(self._spec, attempt)
        sampling = {"do_sample": True, "temperature": heat} if heat else {"do_sample": False}
        with self._on_the_device(questions[0].seed + attempt):
            start = 1 if self._model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
            tokens = self._model.generate(
                **inputs.to(self._device, self._dtype),
                **sampling,
                num_beams=1,
                max_new_tokens=most_tokens,
                eos_token_id=self._ends,
                pad_token_id=self._processor.tokenizer.pad_token_id,
                stopping_criteria=[functools.partial(self._must_stop, start)],
            )
            rows = tokens[:, start:].tolist()
        return list(map(self._read, rows))

    def _read(self, tokens: list[int]) -> Answer:
        end = next((place for place, token in enumerate(tokens) if token in self._ends), None)
        return judged(self._text(tokens[:end]), is_cut_off=end is None)

    def _in_halves(self, questions: Sequence[Question], attempt: int) -> list[Answer]:
        half = len(questions) // 2
        return self.answer(questions[:half], attempt) + self.answer(questions[half:], attempt)

    def answer(self, questions: Sequence[Question], attempt: int) -> list[Answer]:
        """A batch that fails is halved, until it fits the device or the sample at fault is found."""
        if len(questions) > self._largest_call:
            return self._in_halves(questions, attempt)
        try:
            return self._generate(questions, attempt, self._spec.max_tokens)
        except Outage:
            raise
        except Exception as error:
            lacks_memory, detail = is_out_of_memory(error), describe(error)
        if len(questions) > 1:
            if lacks_memory:
                self._largest_call = min(self._largest_call, (len(questions) + 1) // 2)
            return self._in_halves(questions, attempt)
        if lacks_memory:
            raise self._too_large()
        self._check()
        return [Answer(fault=Fault.REFUSED, detail=detail)]

    def close(self) -> None:
        self._is_closed = True
        with self._generating:
            self._model = None
