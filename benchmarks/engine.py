"""One encoder on its device, as a job would set it up."""

from wdsprep.encoders.base import Encoder
from wdsprep.run.device.chooser import Chooser
from wdsprep.run.device.engine import Engine
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.reference import Probe, compute_references
from wdsprep.run.device.runner import Runner
from wdsprep.run.options import Options


def ready_engine(encoder: Encoder, options: Options, batch_size: int, probe: Probe) -> Engine:
    hardware = Hardware.detect(options)
    hardware.activate()
    chooser = Chooser(encoder, hardware, options, batch_size, None, print)
    chooser.probes, chooser.references = [probe], compute_references(encoder, hardware, [probe])
    runner = Runner(chooser, print)
    runner.load()
    return Engine([runner], hardware)
