"""Runs in .venv/trainers, with sd-scripts on its path: `in_sd_scripts.py JOB RESULT`. See test_own_code.py.

Only the loading of the models is ours, since the trainer's own loaders take none but the published sizes.
"""

import importlib
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import diffusers
import outside_kit as kit
import train_network
from library import config_util, flux_models, sd3_models, strategy_base, strategy_lumina, train_util

ONE_PROCESS = SimpleNamespace(num_processes=1, process_index=0, device="cpu")
TEXT = {
    "sdxl": ["hidden_state1", "hidden_state2", "pool2"],
    "sd3": ["lg_out", "t5_out", "lg_pooled", "clip_l_attn_mask", "clip_g_attn_mask", "t5_attn_mask"],
    "flux": ["l_pooled", "t5_out", "txt_ids", "t5_attn_mask"],
    "lumina": ["hidden_state", "input_ids", "attention_mask"],
}
OF_A_BATCH = "latents", "alpha_masks", "original_sizes_hw", "crop_top_lefts", "target_sizes_hw"


def vae_of(pipeline, name):
    if name in ("flux", "lumina"):
        return pipeline.flux_vae(flux_models)
    if name != "sd3":
        return diffusers.AutoencoderKL.from_pretrained(pipeline.folder / "vae")
    config = pipeline.original_vae_config
    sizes = {x: config[x] for x in ("ch", "ch_mult", "num_res_blocks", "z_channels")}
    encoder = sd3_models.VAEEncoder(**sizes)
    with mock.patch.multiple(sd3_models, VAEEncoder=lambda **_: encoder, VAEDecoder=lambda **_: None):
        return pipeline.into(sd3_models.SDVAE())


def use(kind, strategy):
    kind._strategy = strategy


def tokenize_strategy(trainer, arguments, pipeline):
    """The trainer asks for its tokenizers in the order in which the pipeline has them."""
    tokenizers = [pipeline.tokenizer(suffix) for suffix in pipeline.suffixes]
    with (
        mock.patch.object(strategy_base.TokenizeStrategy, "_load_tokenizer", side_effect=tokenizers),
        mock.patch.object(strategy_lumina.AutoTokenizer, "from_pretrained", side_effect=tokenizers),
        mock.patch("library.flux_utils.analyze_checkpoint_state", return_value=(False, False, None, None)),
    ):
        return trainer.get_tokenize_strategy(arguments)


def prepared(trainer, arguments, config, vae, encoders):
    """The steps that `train` takes with a dataset. Whatever the cache lacks is computed by the models."""
    use(strategy_base.LatentsCachingStrategy, trainer.get_latents_caching_strategy(arguments))
    generator = config_util.BlueprintGenerator(config_util.ConfigSanitizer(True, True, False, True))
    group, _ = config_util.generate_dataset_group_by_blueprint(generator.generate(config, arguments).dataset_group)
    trainer.assert_extra_args(arguments, group, None)
    use(strategy_base.TextEncodingStrategy, trainer.get_text_encoding_strategy(arguments))
    caching = trainer.get_text_encoder_outputs_caching_strategy(arguments)
    use(strategy_base.TextEncoderOutputsCachingStrategy, caching)
    for dataset in group.datasets:
        dataset.new_cache_latents(vae, ONE_PROCESS)
        if caching:
            dataset.new_cache_text_encoder_outputs(encoders, ONE_PROCESS)
    group.set_current_strategies()
    return group


def batches(group, name):
    """Each batch as a list of its items, each with its name. Each comes once as it is, and once flipped."""
    for dataset, chance, flip in ((x, *draw) for x in group.datasets for draw in ((0.9, ""), (0.1, "-flip"))):
        dataset.debug_dataset = True  # a batch then names its pictures
        with mock.patch("random.random", return_value=chance):
            for batch in map(dataset.__getitem__, range(len(dataset))):
                tensors = {x: batch[x] for x in OF_A_BATCH}
                tensors |= zip(TEXT.get(name, ()), batch["text_encoder_outputs_list"] or (), strict=True)
                if batch["input_ids_list"]:
                    tensors["tokens"] = batch["input_ids_list"][0]
                names = [Path(key).stem + flip for key in batch["image_keys"]]
                yield [(x, {n: rows[at].numpy() for n, rows in tensors.items()}) for at, x in enumerate(names)]


def run(job):
    script, *words = job["command"]
    module, name = importlib.import_module(Path(script).stem), script.partition("_")[0]
    arguments = module.setup_parser().parse_args([*words, "--train_batch_size=2"])
    train_util.verify_training_args(arguments)
    train_util.prepare_dataset_args(arguments, True)
    importlib.import_module(arguments.network_module)
    kinds = [x for x in vars(module).values() if isinstance(x, type) and issubclass(x, train_network.NetworkTrainer)]
    trainer, pipeline = kinds[-1](), kit.Pipeline(job["pipeline"])
    use(strategy_base.TokenizeStrategy, tokenize_strategy(trainer, arguments, pipeline))
    config = config_util.load_user_config(arguments.dataset_config)
    ours = list(batches(prepared(trainer, arguments, config, None, None), name))
    vae, encoders = vae_of(pipeline, name), list(map(pipeline.encoder, pipeline.suffixes))

    def cached_by_itself():
        with tempfile.TemporaryDirectory() as copy:
            shutil.copytree(job["photos"], copy, dirs_exist_ok=True)
            subset = {"image_dir": copy, "caption_extension": ".txt", "flip_aug": True, "alpha_mask": True}
            own = {"resolution": 64, "enable_bucket": True, "subsets": [subset]}
            own |= {"min_bucket_reso": 64, "max_bucket_reso": 64}
            return list(batches(prepared(trainer, arguments, {"datasets": [own]}, vae, encoders), name))

    return ours, kit.with_each_noise(cached_by_itself, job["draws"])


if __name__ == "__main__":
    kit.main(run)
