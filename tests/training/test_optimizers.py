import copy
import random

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
            rule.step()
        torch.testing.assert_close(ours[1].grad, plain[1].grad)
    torch.testing.assert_close(ours[0][used], plain[0][used])
    torch.testing.assert_close(ours[1], plain[1])
    torch.testing.assert_close(ours[0][[0, 3, 5]], start[[0, 3, 5]] * 0.98**5)


def test_a_tied_tables_sparse_gradients_add_up_to_the_dense_one(train, tmp_path):
    words = random.Random(0).choices([f"w{n}" for n in range(500)], k=20_000)
    lines = (" ".join(words[start : start + 10]) for start in range(0, len(words), 10))
    (tmp_path / "text.txt").write_text("\n\n".join(lines))
    one_step = [f"data.path={tmp_path / 'text.txt'}", "probes=none", "trainer.max_steps=1"]
    sampled = ["optimizer=fast", "optimizer.candidates=20", "optimizer.clip=0.01"]

    def after(sparse):
        run = train(tmp_path / sparse, *one_step, *sampled, f"optimizer.sparse_rows={sparse}")
        saved = torch.load(run / "checkpoints" / "last.ckpt")
        return saved["state_dict"], saved["resume"]["state"]["optimizer"]["state"]

    (weights, moments), (dense_weights, dense_moments) = after("true"), after("false")
    assert 100 < moments[0]["exp_avg"].any(1).sum() < 200  # the rows that the step used
    torch.testing.assert_close(dict(moments), dict(dense_moments), atol=1e-10, rtol=1e-4)
    torch.testing.assert_close(weights, dense_weights)
