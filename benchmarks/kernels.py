"""Every Triton kernel that the VAEs of SD, Qwen-Image and Wan 2.2 launch, compiled for four generations of GPU."""

import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.kit import Setup, line
from benchmarks.launches import ARCHITECTURES, Launch, fake_encoder, watching_launches
from wdsprep.run.device.hardware import DTYPES

# Each generation of GPU, with each precision that it has.
TARGETS = [(sm, precision) for sm in (75, 80, 90, 100) for precision in DTYPES if (sm, precision) != (75, "bf16")]


@dataclass(frozen=True)
class Compiled:
    kernel: str
    architecture: int
    registers: int
    spilled_bytes: int
    wide_loads: int  # instructions that load 16 bytes
    narrow_loads: int
    atomics: int


def variants(
    dtype: torch.dtype,
    shapes: Sequence[tuple[int, int, int]],
    architecture: int = 90,
    models: Collection[str] = ARCHITECTURES,
    frames: int | None = None,
) -> dict[str, Any]:
    """What Triton would compile for these batch sizes, widths and heights, by its own rules of specialisation."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import MockTensor, create_function_from_signature

    backend, found = make_backend(GPUTarget("cuda", architecture, 32)), {}

    def note(launch: Launch) -> None:
        kernel = launch.kernel
        arguments = [MockTensor(x.dtype) if isinstance(x, torch.Tensor) else x for x in launch.arguments.values()]
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(*arguments, **launch.constants)
        _, signature, constants, attributes = kernel._pack_args(backend, {}, bound, specialization, options)
        found[f"{kernel.__name__} {specialization}"] = ASTSource(kernel, signature, constants, attributes)

    for model in models:
        with fake_encoder(model, dtype, frames) as encode, watching_launches(note):
            for shape in shapes:
                encode(*shape)
    return found


def _inspect(source: Any, architecture: int) -> Compiled:
    import triton
    from triton.backends.compiler import GPUTarget

    from wdsprep.encoders.vae.gpu.operations import WARPS

    built = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options={"num_warps": WARPS})
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    numbers = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    ptx = built.asm["ptx"]
    loads, wide_loads = len(re.findall(r"ld\.global", ptx)), len(re.findall(r"ld\.global\S*\.(v4\.b32|v2\.b64)", ptx))
    return Compiled(
        kernel=source.fn.__name__,
        architecture=architecture,
        registers=numbers["REG"],
        spilled_bytes=numbers["STACK"] + numbers["LOCAL"],
        wide_loads=wide_loads,
        narrow_loads=loads - wide_loads,
        atomics=len(re.findall(r"\b(?:atom|red)\.", ptx)),
    )


def compile_all(
    models: Collection[str] = ARCHITECTURES, targets: Iterable[tuple[int, str]] = TARGETS
) -> Iterator[Compiled]:
    for architecture, precision in targets:
        for source in variants(DTYPES[precision], [(32, 256, 256)], architecture, models).values():
            yield _inspect(source, architecture)


def run(setup: Setup) -> None:
    by_kernel = defaultdict(list)
    for compiled in compile_all():
        by_kernel[compiled.kernel].append(compiled)
    for name, builds in by_kernel.items():
        spilled, narrow = (max(getattr(x, field) for x in builds) for field in ("spilled_bytes", "narrow_loads"))
        line(
            f"{name}, {len(builds)} builds",
            f"{max(x.registers for x in builds)} registers",
            f"{spilled} bytes spilled, {narrow} loads of under 16 bytes",
        )
