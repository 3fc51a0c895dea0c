"""Runs in .venv/earlier, with transformers 4: `earlier.py JOB RESULTS`.

JOB is a JSON file with `captions`, a `picture` to edit for each, and the folders of `pipelines` and `tokenizers`. Each
pipeline is called as a user would call it, and stopped when it has encoded the prompt. RESULTS is a folder that gets
a pickle for each name in the job. It holds a result for each caption, or the traceback of a failure.
"""

import inspect
import json
import pickle
import re
import sys
import traceback
from pathlib import Path
from unittest import mock

import diffusers
import torch
import transformers
from PIL import Image

SIDE = 64


class Encoded(Exception):
    pass


def load_encoder(folder, class_name):
    """transformers would fill a weight that it does not find with noise, and go on."""
    if class_name == "T5GemmaEncoder":
        kind = transformers.models.t5gemma.modeling_t5gemma.T5GemmaEncoder
    else:
        kind = getattr(transformers, class_name)
    encoder, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], report
    return encoder


def load_pipeline(folder):
    index = json.loads(Path(folder, "model_index.json").read_text())
    names = [name for name in index if re.fullmatch(r"text_encoder(_\d+)?", name)]
    encoders = {name: load_encoder(Path(folder, name), index[name][1]) for name in names}
    return diffusers.DiffusionPipeline.from_pretrained(folder, **encoders)


def encode(pipeline, caption, picture):
    """What `encode_prompt` first returns. The editing pipelines scale the picture to its own size here."""
    module, encode_prompt = inspect.getmodule(pipeline), pipeline.encode_prompt
    sides = getattr(module, "calculate_dimensions", None)

    def small_sides(area, ratio):
        return sides(SIDE * SIDE if area == 1024 * 1024 else area, ratio)

    def encode_and_stop(*positional, **named):
        raise Encoded(encode_prompt(*positional, **named))

    options = {"height": SIDE, "width": SIDE, "use_resolution_binning": False, "image": Image.open(picture)}
    taken = inspect.signature(pipeline.__call__).parameters
    with (
        mock.patch.object(module, "calculate_dimensions", small_sides, create=True),
        mock.patch.object(pipeline, "encode_prompt", encode_and_stop),
    ):
        try:
            pipeline(prompt=[caption], **{name: value for name, value in options.items() if name in taken})
        except Encoded as encoded:
            return encoded.args[0]
    raise AssertionError("the pipeline did not call encode_prompt")


def run_pipeline(job, folder):
    pipeline = load_pipeline(folder)
    return [encode(pipeline, *pair) for pair in zip(job["captions"], job["pictures"], strict=True)]


def run_tokenizer(job, folder):
    """A script that loads a CLIP by itself gets its tokenizer in this way."""
    return transformers.AutoTokenizer.from_pretrained(folder)(job["captions"])["input_ids"]


def main(job_file, results):
    assert transformers.__version__.startswith("4.")
    torch.set_num_threads(1)
    job = json.loads(Path(job_file).read_text())
    for kind, run in (("pipelines", run_pipeline), ("tokenizers", run_tokenizer)):
        for name, folder in job[kind].items():
            try:
                result = run(job, folder)
            except Exception:  # the other families can still be compared
                result = traceback.format_exc()
            Path(results, name).write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
