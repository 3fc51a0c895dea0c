"""Short training runs in Lightning, accelerate and torchdata, with validation and a resume."""

import json
import os
import subprocess
import sys
from pathlib import Path

import kit
import pytest
import torch

import wdsprep

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:.*__len__"),
]

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture
def program():
    """Lightning is imported only by the tests that need it. It leaves its seed in the environment."""
    from loader.programs import with_lightning

    yield with_lightning
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


def epochs(dataset, count, rank=0, world_size=1):
    """The captions of each batch, as a plain loop gets them."""
    loader = wdsprep.Loader(dataset, 2, rank=rank, world_size=world_size)
    return [[batch["txt"] for batch in loader] for _ in range(count)]


def flat(lists):
    return [item for each in lists for item in each]


def on_two_ranks(command, folder):
    """Runs a program, and gives each rank's notes."""
    loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(kit.free_port()), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, *command], check=True, timeout=300, env=os.environ | loopback)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def under_torchrun(name, datasets, folder):
    launcher = ["-m", "torch.distributed.run", "--master_addr=127.0.0.1", *kit.ranks(2)]
    return on_two_ranks([*launcher, PROGRAMS / name, *datasets, folder], folder)


@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({"every_n_train_steps": 1}, {}),
        ({"every_n_train_steps": 1}, {"max_epochs": None, "max_steps": 30}),
        ({}, {}),
        ({}, {"max_epochs": None, "max_steps": 30}),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 5}),
    ],
    ids=["each step", "each step, max_steps", "each epoch", "each epoch, max_steps", "each validation"],
)
def test_lightning_validates_on_everything_and_resumes_from_any_checkpoint(program, trio, tmp_path, saving, options):
    whole, expected = program.fit(program.loaders(*trio[:2]), tmp_path, saving=saving, **options), epochs(trio[0], 3)
    assert list(whole.trained.values()) == expected
    _sanity_check, *validations = whole.validated
    assert len(validations) >= 3
    assert all(sorted(captions) == sorted(kit.captions(trio[1])) for captions in validations)

    checkpoints = sorted(tmp_path.glob("*.ckpt"))[:-1]
    assert len(checkpoints) >= 2
    for checkpoint in checkpoints:
        resumed = program.fit(program.loaders(*trio[:2]), tmp_path / "resumed", checkpoint, saving, **options)
        step = int(checkpoint.stem.removeprefix("step="))
        assert flat(resumed.trained.values()) == flat(expected)[step:], checkpoint.name
        assert torch.equal(resumed.layer.weight, whole.layer.weight)


def test_lightnings_sanity_check_takes_no_batches_from_a_loader_that_keeps_its_place(program, trio, tmp_path):
    _sanity_check, validation = program.fit(
        program.loaders(*trio[:2], keep_place=True), tmp_path, max_epochs=1
    ).validated
    assert sorted(validation) == sorted(kit.captions(trio[1]))


def test_lightning_with_short_epochs_goes_on_through_the_dataset(program, trio, tmp_path):
    model = program.fit(program.loaders(*trio[:2]), tmp_path, limit_train_batches=5, max_epochs=4)
    assert flat(model.trained.values()) == flat(epochs(trio[0], 2))


def test_lightning_on_two_processes_and_then_on_one_and_on_two(program, trio, tmp_path):
    def run(folder, resume=""):
        return on_two_ranks([PROGRAMS / "with_lightning.py", *trio[:2], folder, resume], folder)

    ranks = run(tmp_path)
    for rank, notes in enumerate(ranks):
        assert list(notes["trained"].values()) == epochs(trio[0], 3, rank, 2)
    assert sorted(flat(notes["validated"][-1] for notes in ranks)) == sorted(kit.captions(trio[1]))

    saving = {"every_n_train_steps": 1}
    alone = program.fit(program.loaders(*trio[:2]), tmp_path / "alone", tmp_path / "step=02.ckpt", saving)
    first, *later = epochs(trio[0], 3)
    before = flat(notes["trained"]["0"][:2] for notes in ranks)
    assert sorted(before + alone.trained[0]) == sorted(first)
    assert [alone.trained[1], alone.trained[2]] == later

    again = run(tmp_path / "again", tmp_path / "alone/step=04.ckpt")
    rest = flat(flat(notes["trained"].values())[:2] for notes in again)
    assert sorted(before + alone.trained[0][:2] + rest) == sorted(first)
    for rank, notes in enumerate(again):
        assert flat(notes["trained"].values())[2:7] == epochs(trio[0], 2, rank, 2)[1]


def test_accelerate_on_two_processes(trio, tmp_path):
    for rank, notes in enumerate(under_torchrun("with_accelerate.py", trio[:2], tmp_path)):
        whole, resumed = notes["whole"], notes["resumed"]
        assert whole["trained"] == flat(epochs(trio[0], 2, rank, 2))
        assert resumed["trained"] == whole["trained"][3:]
        assert resumed["weights"] == whole["weights"]
        assert resumed["validated"] == whole["validated"] == [10, 10]
        assert ["a second time" in refusal for refusal in notes["refusals"]] == [True, True]


def test_torchdata_on_two_processes(trio, tmp_path):
    for rank, notes in enumerate(under_torchrun("with_torchdata.py", trio[:2], tmp_path)):
        assert notes["whole"]["trained"] == flat(epochs(trio[0], 2, rank, 2))
        assert notes["resumed"] == [notes["whole"]] * 12


def test_wrappers_that_would_repeat_batches_are_refused(program, trio, tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = wdsprep.Loader(trio[0], 2)
    for wrapper in (torch.utils.data.DataLoader, StatefulDataLoader):
        with pytest.raises(wdsprep.UsageError, match="num_workers=0, and the Loader workers=N"):
            list(wrapper(loader, batch_size=None, num_workers=1))
        with pytest.raises(wdsprep.UsageError, match="give Lightning the Loader itself"):
            program.fit([wrapper(loader, batch_size=None)], tmp_path)


def test_a_loader_that_gave_batches_before_its_ranks_were_known_is_refused(trio, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    used, unused = wdsprep.Loader(trio[0], 2), wdsprep.Loader(trio[0], 2)
    next(iter(used))
    assert len(unused) == 5
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert len(unused) == 10
        with pytest.raises(wdsprep.UsageError, match="as rank 0 of 2.*become rank 0 of 1; use a new Loader"):
            iter(used)
    finally:
        torch.distributed.destroy_process_group()
