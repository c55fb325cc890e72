import copy

import torch
import torch.nn.functional as F
from torch import nn

from lm_dynamics.training.optimizers import RowAdamW, clip_gradients


def test_rows_that_every_step_uses_move_as_under_adamw_and_the_others_only_decay():
    torch.manual_seed(0)
    ours = nn.ParameterList([torch.randn(6, 3), torch.randn(3)])
    plain, start = copy.deepcopy(ours), ours[0].detach().clone()
    options = {"lr": 0.1, "betas": (0.5, 0.9), "weight_decay": 0.2}
    rules = RowAdamW(ours, fused=True, **options), torch.optim.AdamW(plain, **options)
    used = torch.tensor([4, 1, 4, 2])
    for _ in range(5):
        for weights, rule in zip((ours, plain), rules, strict=True):
            rule.zero_grad()
            (
                F.embedding(used, weights[0], sparse=weights is ours) @ weights[1]
            ).exp().sum().backward()
            (clip_gradients if weights is ours else nn.utils.clip_grad_norm_)(weights, 0.5)
            torch.testing.assert_close(weights[1].grad, ours[1].grad)
            rule.step()
    torch.testing.assert_close(ours[0][used], plain[0][used])
    torch.testing.assert_close(ours[1], plain[1])
    torch.testing.assert_close(ours[0][[0, 3, 5]], start[[0, 3, 5]] * 0.98**5)
