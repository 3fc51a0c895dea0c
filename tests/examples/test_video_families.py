"""From mp4 files to the denoiser's output, against each video pipeline's own call on the same frames."""

import contextlib
import functools
import inspect
from types import SimpleNamespace
from unittest import mock

import batches
import diffusers as df
import kit
import noising
import pipelines
import pytest
import torch
import video_families
import video_sets
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image
from training_steps import Reached, call_options, calls_of
from video_sets import CAPTIONS, FRAMES, SIZE

import wdsprep

pytestmark = pytest.mark.slow

MODELS = [*pipelines.VIDEO, *pipelines.VIDEO_VARIANTS]
# The class that takes a picture, for the models that serve both tasks.
FROM_A_PICTURE = {
    "Wan 2.2 5B": "WanImageToVideoPipeline",
    "LTX": "LTXImageToVideoPipeline",
    "LTX Condition": "LTXConditionPipeline",
}
TEXT = {"encoder_hidden_states": "encoder_attention_mask", "encoder_hidden_states_2": "encoder_attention_mask_2"}
FIRST_COLUMNS = {
    "Wan I2V": {"first_latent", "first_hidden"},
    "HunyuanVideo 1.5 I2V": {"first_hidden"},
    **dict.fromkeys(["Wan 2.2 A14B I2V", "CogVideoX I2V", "CogVideoX 1.5 I2V"], {"first_latent"}),
}


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    """A model's dataset, with its default rate and columns. Its latents are means, so they can be compared."""

    @functools.cache
    def prepare(model):
        folder = tmp_path_factory.mktemp("video")
        fields = video_sets.FIELDS | {"model": pipelines.saved(folder / "model", model)}
        if model not in ("Wan 2.2 5B", "HunyuanVideo 1.5 I2V"):  # for these two it must be the default
            fields["vae.latent"] = "mean"
        options = {"device": "cpu", "precision": "fp32", "threads": 1, "workers": 1, "quiet": True}
        wdsprep.prepare(video_sets.write(folder / "videos", model), folder / "latents", set=fields, **options)
        return folder / "latents"

    return prepare


def batch_of(dataset):
    """As the example's script reads it, and the number of each sample's video."""
    loader = batches.open_loader(dataset, len(CAPTIONS))
    batch = batches.on_device(next(iter(loader)), loader.manifest, "cpu", torch.float32)
    numbers = [int(record["source_key"].rpartition("/")[2][0]) for record in batch["json"]]
    assert sorted(numbers) == [0, 1, 2]
    return loader.manifest, batch, numbers


def pipeline_for(model, from_a_picture):
    pipeline = pipelines.build(model)
    if from_a_picture and model in FROM_A_PICTURE:
        settings = {"expand_timesteps": True} if model.startswith("Wan") else {}
        pipeline = getattr(df, FROM_A_PICTURE[model])(**pipeline.components, **settings)
        pipeline.set_progress_bar_config(disable=True)
    return pipeline


def in_its_layout(model, latents):
    """From [B, C, T, h, w], and back."""
    return latents.transpose(1, 2) if model.startswith("CogVideoX") else latents


def call(pipeline, model, number, noise, from_a_picture, is_guided=False):
    """As a user would, with the video's caption and first frame. Only the pipeline's chance is taken away."""
    wanted = {"width": SIZE[0], "height": SIZE[1], "num_frames": FRAMES, "guidance_scale": 1.0 + is_guided}
    wanted |= {"frame_rate": video_sets.rate_of(model, number), "image_cond_noise_scale": 0.0}
    if from_a_picture:
        wanted["image"] = Image.fromarray(video_sets.frames_of(number)[0])
    set_timesteps = pipeline.scheduler.set_timesteps

    @functools.wraps(set_timesteps)
    def from_the_middle(*positional, **named):
        set_timesteps(*positional, **named)
        pipeline.scheduler.timesteps = pipeline.scheduler.timesteps[1:2]

    with contextlib.ExitStack() as stack:
        patch = lambda *what: stack.enter_context(mock.patch.object(*what))  # noqa: E731
        patch(inspect.getmodule(pipeline), "randn_tensor", lambda *_, **__: in_its_layout(model, noise).clone())
        patch(DiagonalGaussianDistribution, "sample", lambda self, *_, **__: self.mean)
        patch(pipeline.scheduler, "set_timesteps", from_the_middle)
        if model.startswith("Hunyuan"):  # it takes neither its size nor its guidance as arguments
            patch(pipeline.video_processor, "calculate_default_height_width", lambda **_: SIZE[::-1])
            patch(pipeline, "guider", df.ClassifierFreeGuidance(1.0 + is_guided))
        pipeline(prompt=CAPTIONS[number], **call_options(pipeline, **wanted, num_inference_steps=3))


def first_step(pipeline, *arguments, **options):
    """The denoiser's arguments in each call of the first step, its last output, and the scheduler's timestep."""
    outputs = []

    def stop(_, timestep, *__, **___):
        raise Reached(timestep)

    with (
        calls_of(pipeline.transformer) as calls,
        pipeline.transformer.register_forward_hook(lambda _, __, output: outputs.append(output[0])),
        mock.patch.object(pipeline.scheduler, "step", stop),
        pytest.raises(Reached) as reached,
    ):
        call(pipeline, *arguments, **options)
    return SimpleNamespace(calls=calls, output=outputs[-1], timestep=reached.value.args[0].flatten()[0].abs())


def with_its_extra_frame(model, latents):
    return torch.cat([latents[:, :, :1], latents], 2) if model.startswith("CogVideoX 1.5") else latents


def text_of(arguments, name, row):
    """Less the padding that the denoiser is told to ignore."""
    mask = arguments.get(TEXT[name])
    return arguments[name][row] if mask is None else arguments[name][row][mask[row].bool()]


def assert_close(ours, exact, what):
    assert ours.shape == exact.shape, what
    assert kit.distance(ours, exact) < 1e-3 if exact.any() else not ours.any(), what


def check_conditions(model, ours, exact, row):
    """Each by itself, or a small one's fault would be lost beside the noise."""
    for name in TEXT.keys() & exact.keys():
        assert_close(text_of(ours, name, row), text_of(exact, name, 0), name)
    assert ("encoder_hidden_states_image" in ours) == ("encoder_hidden_states_image" in exact)
    for name in {"encoder_hidden_states_image", "image_embeds"} & exact.keys():
        if exact[name].any():
            assert_close(ours[name][row], exact[name][0], name)
    inputs, exact_inputs = (in_its_layout(model, x["hidden_states"]) for x in (ours, exact))
    if model.startswith("LTX"):  # tokens, of which the first frame has six
        assert_close(inputs[row, :6], exact_inputs[0, :6], "the first frame")
        return
    for channel in range(0, exact_inputs.shape[1], 4):
        for frames in (slice(1), slice(1, None)):
            part = slice(channel, channel + 4), frames
            assert_close(inputs[row][part], exact_inputs[0][part], part)


def check_places(denoiser, ours, exact, row):
    """A small random denoiser hardly minds a wrong rate, so its output alone would not show one."""
    torch.testing.assert_close(ours["timestep"][row].double().flatten().unique(), exact["timestep"].double().unique())
    torch.testing.assert_close(ours.get("image_rotary_emb"), exact.get("image_rotary_emb"))
    torch.testing.assert_close(ours.get("ofs"), exact.get("ofs"))
    if "video_coords" in exact:
        torch.testing.assert_close(ours["video_coords"][row], exact["video_coords"][0])
    elif "video_coords" in ours:
        rope, sizes = denoiser.rope, [exact[name] for name in ("num_frames", "height", "width")]
        places = rope._prepare_video_coords(1, *sizes, exact["rope_interpolation_scale"], "cpu")[0]
        units = torch.tensor([rope.base_num_frames, rope.base_height, rope.base_width])
        torch.testing.assert_close(ours["video_coords"][row].T, places * units)


TASKS = [(model, model.endswith("I2V")) for model in MODELS] + [(model, True) for model in FROM_A_PICTURE]


@pytest.mark.parametrize(("model", "from_a_picture"), TASKS)
@torch.no_grad()
def test_a_batch_gives_the_denoisers_own_output(encoded, model, from_a_picture):
    manifest, batch, numbers = batch_of(encoded(model))
    assert {name for name in manifest["columns"] if name.startswith("first_")} == FIRST_COLUMNS.get(model, set())
    pipeline, clean = pipeline_for(model, from_a_picture), with_its_extra_frame(model, batch["latent"])
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    steps = [first_step(pipeline, model, number, noise[[row]], from_a_picture) for row, number in enumerate(numbers)]
    timesteps = steps[0].timestep.expand(len(noise))
    if model == "LTX Condition":  # its scheduler is given each token's timestep, and the denoiser the largest
        timesteps = steps[0].calls[0]["timestep"].max().expand(len(noise))

    def add_noise(latents, patch=2):
        assert torch.equal(latents, clean)
        return noising.Noised(noise, timesteps, -noise)

    with calls_of(pipeline.transformer) as calls:
        prediction, target = video_families.function_for(manifest, from_a_picture)(
            pipeline.transformer, batch, add_noise
        )
    assert prediction.shape == batch["latent"].shape
    assert torch.equal(target, -noise[:, :, -target.shape[2] :])
    is_first_given = from_a_picture and model in FROM_A_PICTURE
    assert torch.equal(prediction[:, :, 0], target[:, :, 0]) == is_first_given  # then it has no loss
    predicted = slice(is_first_given - target.shape[2], None)
    for row, step in enumerate(steps):
        check_conditions(model, calls[0], step.calls[0], row)
        check_places(pipeline.transformer, calls[0], step.calls[0], row)
        output = in_its_layout(model, step.output)
        if model.startswith("LTX"):
            output = pipeline._unpack_latents(output, *noise.shape[2:])
        assert_close(prediction[row, :, predicted], output[0, :, predicted], "the output")


@pytest.mark.parametrize("model", MODELS)
@torch.no_grad()
def test_the_pipeline_decodes_what_its_vae_makes_of_the_frames(encoded, model):
    """It is given the stored latent as its noise, and its scheduler leaves that as it is."""
    _, batch, numbers = batch_of(encoded(model))
    pipeline, from_a_picture = pipelines.build(model), model.endswith("I2V")

    def stop(latents, *_, **__):
        raise Reached(latents)

    stored = with_its_extra_frame(model, batch["latent"][:1])
    with (
        mock.patch.object(pipeline.scheduler, "step", lambda _, __, latents, *___, **____: (latents,)),
        mock.patch.object(pipeline.vae, "decode", stop),
        pytest.raises(Reached) as reached,
    ):
        call(pipeline, model, numbers[0], stored, from_a_picture)
    frames = torch.from_numpy(video_sets.frames_of(numbers[0])).permute(3, 0, 1, 2)[None] / 127.5 - 1
    assert_close(reached.value.args[0], pipeline.vae.encode(frames).latent_dist.mean, "the latent")


@pytest.mark.parametrize("model", pipelines.VIDEO)
@torch.no_grad()
def test_a_dropped_caption_is_what_guidance_steers_away_from(encoded, model):
    loader = wdsprep.Loader(encoded(model), 1, caption_dropout=1.0)
    batch, pipeline = next(iter(loader)), pipelines.build(model)
    step = first_step(pipeline, model, 0, batch["latent"].float(), model.endswith("I2V"), is_guided=True)
    # A pipeline calls its denoiser once more for it, or puts it first in a batch of two.
    assert sum(len(arguments["encoder_hidden_states"]) for arguments in step.calls) == 2
    for name, stream in zip(TEXT, ("prompt", "prompt2"), strict=True):
        if name in step.calls[-1]:
            ours = {name: batch[f"{stream}_hidden"].float()}
            if TEXT[name] in step.calls[-1]:
                ours[TEXT[name]] = batch[f"{stream}_mask"]
            assert_close(text_of(ours, name, 0), text_of(step.calls[-1], name, 0), name)


@pytest.mark.parametrize("model", pipelines.VIDEO)
def test_every_family_trains_on_clips_in_bf16(tmp_path, encoded, train, model):
    flags = ["--from-first-frame"] if model == "LTX" else []
    train(encoded(model), tmp_path, "--steps", 1, "--batch-size", 2, "--precision", "bf16", *flags)
    pipeline = pipelines.build(model)
    if model.startswith("Hunyuan"):
        assert not hasattr(pipeline, "load_lora_weights")  # as docs/lora.md says
        pipeline.transformer.load_lora_adapter(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    else:
        pipeline.load_lora_weights(tmp_path)
    learned = [bool(x.any()) for name, x in pipeline.transformer.named_parameters() if "lora_B" in name]
    assert sum(learned) > len(learned) / 2


@torch.no_grad()
def loss_of(pipeline, dataset):
    """Always with the same noise."""
    manifest, batch, _ = batch_of(dataset)
    torch.manual_seed(0)
    predict, add_noise = video_families.function_for(manifest), noising.noising_for(pipeline.scheduler)
    return sum(torch.nn.functional.mse_loss(*predict(pipeline.transformer, batch, add_noise)) for _ in range(4)) / 4


@pytest.mark.parametrize("model", ["Wan", "Wan I2V"])
def test_the_loss_falls_on_clips(tmp_path, encoded, train, model):
    dataset, pipeline = encoded(model), pipelines.build(model)
    printed = train(dataset, tmp_path, "--steps", 60, "--batch-size", 3, "--learning-rate", 0.01, "--print-every", 20)
    first, _, last = (float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step "))
    before = loss_of(pipeline, dataset)
    pipeline.load_lora_weights(tmp_path)
    print(f"{model}: printed {first} to {last}, and in the pipeline {before:.4f} to {loss_of(pipeline, dataset):.4f}")
    assert last < first
    assert loss_of(pipeline, dataset) < 0.9 * before


def test_hunyuanvideo_trains_on_a_batch_that_quotes_no_words(tmp_path, encoded, train):
    """Its second stream of text is then empty."""
    printed = train(encoded("HunyuanVideo 1.5"), tmp_path, "--steps", 3, "--batch-size", 1, "--print-every", 1)
    losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step ")]
    assert torch.tensor(losses).isfinite().tolist() == [True] * 3


def test_a_model_for_text_alone_cannot_start_from_a_frame(tmp_path, encoded, train):
    assert "can start from a picture" in train(encoded("Wan"), tmp_path, "--from-first-frame", status=2)


def test_a_resume_that_forgets_the_first_frame_is_refused(tmp_path, encoded, train):
    dataset = encoded("LTX")
    train(dataset, tmp_path, "--steps", 1, "--from-first-frame")
    assert "'from_first_frame': True" in train(dataset, tmp_path, "--steps", 2, status=2)
    assert "going on after step 1" in train(dataset, tmp_path, "--steps", 2, "--from-first-frame")


def test_a_video_pipeline_trains_on_a_dataset_of_stills(tmp_path, prepared, train):
    assert "step 1 loss" in train(prepared("LTX").dataset, tmp_path, "--steps", 1)


def test_cogvideox_gets_the_noise_of_its_own_scheduler():
    scheduler, clean = df.CogVideoXDDIMScheduler(prediction_type="v_prediction"), torch.ones(8, 4, 3, 2, 2)
    noisy, timesteps, velocity = noising.noising_for(scheduler)(clean)
    signal = scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1, 1).float()
    torch.testing.assert_close(signal.sqrt() * noisy - (1 - signal).sqrt() * velocity, clean)
