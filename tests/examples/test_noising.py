"""A denoiser that predicted its target exactly must lead the pipeline's scheduler to the clean latents."""

import diffusers as df
import noising
import pytest
import torch

BETAS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}


@pytest.fixture
def clean():
    torch.manual_seed(0)
    return torch.randn(3, 4, 8, 12)


@pytest.mark.parametrize("kind", ["PNDMScheduler", "EulerDiscreteScheduler", "DPMSolverMultistepScheduler"])
@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_a_diffusion_models_target(clean, kind, prediction_type):
    scheduler = getattr(df, kind)(**BETAS, prediction_type=prediction_type)
    sampler = df.DDIMScheduler(**BETAS, prediction_type=prediction_type, clip_sample=False)
    sampler.set_timesteps(10)
    for noisy, timestep, target, exact in zip(*noising.noising_for(scheduler)(clean), clean, strict=True):
        assert not torch.allclose(noisy, exact, atol=0.01)
        found = sampler.step(target, int(timestep), noisy).pred_original_sample
        torch.testing.assert_close(found, exact, atol=1e-4, rtol=0)


def test_the_betas_are_the_schedulers_even_where_they_are_its_defaults():
    scheduler = df.LCMScheduler()
    assert torch.equal(noising.noising_for(scheduler).scheduler.betas, scheduler.betas)


def test_a_flow_models_target(clean):
    add_noise = noising.noising_for(df.FlowMatchEulerDiscreteScheduler(shift=3.0))
    for noisy, timestep, target, exact in zip(*add_noise(clean), clean, strict=True):
        sampler = df.FlowMatchEulerDiscreteScheduler()
        sampler.set_timesteps(sigmas=[float(timestep) / 1000])
        torch.testing.assert_close(sampler.step(target, sampler.timesteps[0], noisy).prev_sample, exact)


@pytest.mark.parametrize("kind", [df.DPMSolverMultistepScheduler, df.UniPCMultistepScheduler])
def test_the_solvers_of_sana_and_wan_take_the_same_target(clean, kind):
    scheduler = kind(**FLOW)
    noisy, timesteps, target = noising.noising_for(scheduler)(clean[:1])
    scheduler.sigmas, scheduler._step_index = timesteps / 1000, 0
    torch.testing.assert_close(scheduler.convert_model_output(target, sample=noisy), clean[:1])


@pytest.mark.parametrize(
    ("scheduler", "told"),
    [
        (df.FlowMatchEulerDiscreteScheduler(shift=6.0), {"sigmas": [1, 0.5]}),
        (df.FlowMatchEulerDiscreteScheduler(shift=6.0, use_dynamic_shifting=True), {"sigmas": [1, 0.5], "mu": 0.5}),
        (
            df.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, time_shift_type="linear"),
            {"sigmas": [1, 0.5], "mu": 0.5},
        ),
        (df.DPMSolverMultistepScheduler(**FLOW), {"num_inference_steps": 2}),
    ],
)
def test_half_of_the_timesteps_lie_above_the_schedulers_middle_one(scheduler, told):
    torch.manual_seed(0)
    timesteps = noising.noising_for(scheduler)(torch.zeros(4000, 1, 32, 32)).timesteps  # 256 tokens
    scheduler.set_timesteps(**told)
    assert float((timesteps > scheduler.timesteps[1]).float().mean()) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("span", [(0, 0.875), (0.875, 1)])
def test_one_of_two_denoisers_gets_only_its_own_timesteps(span):
    torch.manual_seed(0)
    timesteps = noising.noising_for(df.UniPCMultistepScheduler(**FLOW), span)(torch.zeros(999, 1, 2, 2)).timesteps
    assert span[0] <= timesteps.min() / 1000 < span[0] + 0.2
    assert span[1] - 0.02 < timesteps.max() / 1000 <= span[1]


def test_noise_of_another_kind_is_refused():
    with pytest.raises(ValueError, match="EDMDPMSolverMultistepScheduler"):
        noising.noising_for(df.EDMDPMSolverMultistepScheduler())
