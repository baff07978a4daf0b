"""The sigmoid focal loss of mmcv and mx_driving, in stock torch."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def compute_focal_losses(
    logits: Tensor, targets: Tensor, weights: Tensor | None, gamma: float, alpha: float
) -> Tensor:
    """Return the loss of each of `logits` [N,C]. A class in `targets` [N] of C is the background.

    `weights` scales each row by the entry of its class.
    """
    is_target = targets[:, None] == torch.arange(logits.shape[1], device=logits.device)
    margins = logits.where(is_target, -logits)
    # Unlike pow(), this has a finite gradient where the sigmoid underflows and `gamma` is below 1.
    losses = -(gamma * logsigmoid(-margins)).exp() * logsigmoid(margins)
    losses = torch.where(is_target, alpha * losses, (1 - alpha) * losses)
    return losses if weights is None else losses * weights[targets, None]
