"""How far an encoder's output is from the exact one."""

import torch

from wdsprep.dataset.columns import Column, Role


def distances(ours: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """For each sample: the relative L2 distance or, for whole numbers, the share that differ. Never NaN."""
    ours, exact = ours.reshape(len(ours), -1), exact.reshape(len(exact), -1)
    if not exact.is_floating_point():
        return (ours != exact).float().mean(1)
    relative = (ours.float() - exact.float()).norm(dim=1) / exact.float().norm(dim=1).clamp_min(1e-12)
    return relative.nan_to_num(torch.inf, torch.inf)


def _score_distances(column: Column, ours: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """A score may lie near 0, where a relative error means nothing. There it is held against the scale of its kind."""
    least = 0.1 if column.settings.get("output") in ("softmax", "sigmoid", "cosine") else 1.0
    return ((ours - exact).abs() / exact.abs().clamp_min(least)).nan_to_num(torch.inf, torch.inf)


def column_distances(
    column: Column | None, ours: torch.Tensor, exact: torch.Tensor, left_out: torch.Tensor | None = None
) -> torch.Tensor:
    """As `distances`, but a text encoder's states are also compared token by token.

    Inside a trained language model, the first token's state is so large that it would hide any error in the others.
    `left_out` is [B, tokens]. The states that it marks need only be finite.
    """
    if column and column.role is Role.SCORE:
        return _score_distances(column, ours, exact)
    if column and left_out is not None:
        shape = [len(exact), *(-1 if axis == "token" else 1 for axis in column.axes)]
        counts = ~left_out.to(exact.device).view(shape)
        ours, exact = ours * counts, exact * counts
    whole = distances(ours, exact)
    if not (column and column.role is Role.HIDDEN and exact.numel()):
        return whole
    by_token = distances(ours.flatten(0, -2), exact.flatten(0, -2)).view(len(exact), -1)
    is_real = (exact != 0).any(-1).view(len(exact), -1)
    mean = by_token.where(is_real, 0).sum(1) / is_real.sum(1).clamp_min(1)
    return torch.maximum(whole, mean)
