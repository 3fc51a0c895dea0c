"""What the Triton form would ask of a GPU, found out without one."""

import json
import os
import subprocess
import sys

import kit
import pytest

pytest.importorskip("triton")


def with_the_real_compiler(code):
    """This process may hold Triton's interpreter instead."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = f"import json, torch\nfrom benchmarks import kernels\nprint(json.dumps({code}))"
    return json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=kit.ROOT))


def test_one_image_moves_under_900_megabytes_with_no_pass_for_layout_or_padding():
    from benchmarks import traffic

    by_operator = traffic.triton_form("SD", 256)
    assert sum(by_operator.values()) <= 900 < sum(traffic.diffusers_form("SD", 256).values())
    kernels = {"add_and_measure", "add_and_pad", "normalize", "softmax"}
    assert {name for name, megabytes in by_operator.items() if megabytes > 5} == {"convolution", "bmm", *kernels}
    assert not {"clone", "copy_", "constant_pad_nd"} & by_operator.keys()


@pytest.mark.parametrize(
    ("model", "side"), [("Qwen-Image", 1024), pytest.param("Wan 2.2", 256, marks=pytest.mark.slow)]
)
def test_wans_architecture_moves_at_most_60_percent_of_the_2d_forms_bytes(model, side):
    from benchmarks import traffic

    by_operator = traffic.triton_form(model, side)
    assert sum(by_operator.values()) <= 0.6 * sum(traffic.diffusers_form(model, side).values())
    assert not {"clone", "copy_", "constant_pad_nd"} & by_operator.keys()


@pytest.mark.slow
def test_no_bucket_or_batch_size_compiles_a_kernel_anew():
    others = [(1, 16, 16), (3, 80, 48), (17, 832, 1216), (64, 1024, 1024)]
    first, all_shapes = with_the_real_compiler(
        f"[sorted(kernels.variants(torch.float16, x)) for x in ([(32, 256, 256)], {others})]"
    )
    assert first == all_shapes != []


@pytest.mark.slow
def test_every_kernel_compiles_for_four_generations_with_no_spill_and_only_wide_loads():
    from wdsprep.encoders.vae.gpu import kernels

    some_targets = [(75, "fp16"), (80, "fp32"), (90, "fp16"), (100, "bf16")]  # the benchmark's row takes them all
    selections = [(["SD"],), (["Qwen-Image", "Wan 2.2"], some_targets)]
    builds = with_the_real_compiler(f"[vars(build) for x in {selections} for build in kernels.compile_all(*x)]")
    names = {name for name, value in vars(kernels).items() if hasattr(value, "arg_names") and name[0] != "_"}
    assert {(x["kernel"], x["architecture"]) for x in builds} == {(x, sm) for x in names for sm in (75, 80, 90, 100)}
    assert [x for x in builds if x["spilled_bytes"] or x["narrow_loads"] or x["atomics"] or not x["wide_loads"]] == []


@pytest.mark.slow
def test_a_clip_moves_under_a_third_of_diffusers_bytes_with_no_pass_for_layout_or_padding():
    from benchmarks import traffic

    clip = "Wan 2.1", 832, 480, 17
    by_operator = traffic.triton_form_of_a_clip(*clip)
    total = sum(by_operator.values())
    assert total < sum(traffic.diffusers_form_of_a_clip(*clip).values()) / 3
    assert sum(by_operator.get(name, 0) for name in ("clone", "cat", "constant_pad_nd")) < total / 1000


@pytest.mark.slow
def test_clips_launch_only_the_kernels_that_are_compiled_for_stills():
    stills, clips = with_the_real_compiler(
        "[sorted(kernels.variants(torch.float16, [(1, 832, 480)], 90, *x))"
        " for x in [(['Qwen-Image', 'Wan 2.2'],), (['Wan 2.1', 'Wan 2.2'], 13)]]"
    )
    assert stills == clips != []
