"""Has the CPU decide all that a GPU would, so that a GPU's job can run with real values."""

import dataclasses

from wdsprep.encoders import devices
from wdsprep.run.device import hardware


def take_the_gpus_path(monkeypatch, forms_of="cuda"):
    monkeypatch.setitem(devices.KINDS, "cpu", dataclasses.replace(devices.KINDS["cuda"], name=forms_of))
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: True)
