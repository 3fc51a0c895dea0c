"""A torch module of the user's own: making it, calling it, and blaming the right line and sample."""

import copy
import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from wdsprep.dataset.manifest import ModelRecord
from wdsprep.encoders import layers
from wdsprep.encoders.base import ON_HOST, is_out_of_memory
from wdsprep.media.images.spec import View
from wdsprep.plugins import Plugin, PluginError
from wdsprep.records import Size
from wdsprep.text import first_few


def names_tensor(encoder: str) -> str:
    return f"{encoder}/names{ON_HOST}"


def telling_sizes(view: View) -> list[Size]:
    """A few of the sizes that can come, among which every axis that depends on the size differs."""
    sizes = view.sizes or ((256, 256), (384, 320))
    by_area = sorted(sizes, key=lambda size: size[0] * size[1])
    return list(dict.fromkeys([min(sizes), max(sizes), by_area[0], by_area[-1]]))


def made_up_pixels(size: Size, device: torch.device) -> torch.Tensor:
    """Two images of noise, as uint8 [2, H, W, 3]."""
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, (2, size[1], size[0], 3), np.uint8)).to(device)


def describe_value(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"


def _weights_digest(module: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for name, value in module.state_dict().items():
        if isinstance(value, torch.Tensor):
            digest.update(name.encode())
            digest.update(value.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


class UserNet(torch.nn.Module):
    """The user's module on a device. Its weights stay as they are, and `dtype` is applied through autocast."""

    def __init__(self, module: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.module, self.device, self.dtype = module, device, dtype


class UserModule:
    def __init__(self, use: str, options: Mapping[str, Any]) -> None:
        self.plugin, self._options = Plugin.find(use), options
        self._weights: str | None = None

    @property
    def record(self) -> ModelRecord:
        """Once a module has been made. Its revision changes with the plug-in's file and with the weights."""
        return {"model": self.plugin.use, "revision": f"{self.plugin.digest}+weights:{self._weights}"}

    def _call_factory(self) -> Any:
        """Options are keyword arguments, unless the function's only parameter is called `options`."""
        factory, options = self.plugin.load(), copy.deepcopy(dict(self._options))
        try:
            parameters = list(inspect.signature(factory).parameters.values())
            takes_dict = [(x.name, x.kind is x.VAR_KEYWORD) for x in parameters] == [("options", False)]
            # Every rank and every run must get the same weights, also where they are drawn at random.
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                torch.default_generator.manual_seed(0)
                return factory(options) if takes_dict else factory(**options)
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            raise self.plugin.failure(error, f"to make its module from the options {dict(self._options)}") from error

    def make(self, device: torch.device, dtype: torch.dtype) -> UserNet:
        module = self._call_factory()
        if not isinstance(module, torch.nn.Module):
            raise self.plugin.breach(None, f"returns {describe_value(module)}; it must return a torch.nn.Module")
        weights = _weights_digest(module)
        self._weights = self._weights or weights
        if weights != self._weights:
            raise self.plugin.breach(None, "gives other weights each time it is called; load them, or seed them")
        return UserNet(module.eval().requires_grad_(False), device, dtype).to(device)

    def call(self, net: Any, function: Callable[[Any], Any], batch: Any, names: Sequence[str]) -> Any:
        """`function` is the module or a method of it. If it raises, the samples are tried alone, to name one."""
        try:
            with layers.autocast(net.device, net.dtype):
                return function(batch)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if len(names) > 1:
                for at, name in enumerate(names):
                    self.call(net, function, batch[at : at + 1], [name])
            failure = self.plugin.failure(error, f"on {first_few(names, 3)}")
            if net.dtype != torch.float32:
                failure = PluginError(f"{failure}. If it cannot run in half precision, add --precision fp32")
            raise failure from error

    def breach(self, function: Any, problem: str, names: Sequence[str]) -> PluginError:
        return self.plugin.breach(function, f"for {first_few(names, 3)} {problem}")
