"""How far an encoder's output is from the exact one."""

import torch


def distances(ours: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """For each sample: the relative L2 distance or, for whole numbers, the share that differ. Never NaN."""
    ours, exact = ours.reshape(len(ours), -1), exact.reshape(len(exact), -1)
    if not exact.is_floating_point():
        return (ours != exact).float().mean(1)
    relative = (ours.float() - exact.float()).norm(dim=1) / exact.float().norm(dim=1).clamp_min(1e-12)
    return relative.nan_to_num(torch.inf, torch.inf)
