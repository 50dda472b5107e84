"""The balancing losses, noisy gating, and the scripts that train."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from fused_moe import GlobalBalance, MoE, NoisyTopK, balance_loss
from tests.support import cases
from tests.support.ranks import on_ranks

E, K = 6, 2


def routed(*lead):
    logits = (torch.randn(*lead, E) + torch.arange(E) / 3).requires_grad_()
    return logits, logits.topk(K).indices


def gradient(loss, leaf):
    return torch.autograd.grad(loss, leaf)[0]


@pytest.mark.parametrize("masked", [False, True])
def test_equals_transformers(masked):
    theirs = pytest.importorskip("transformers.models.mixtral.modeling_mixtral").load_balancing_loss_func
    (logits, ids), mask = routed(3, 7), (torch.rand(3, 7) < 0.6).long() if masked else None
    ours, expected = balance_loss(logits, ids, mask), theirs((logits.flatten(0, 1),), E, K, mask)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradient(ours, logits), gradient(expected, logits))


def test_padding_counts_for_nothing_whatever_it_holds():
    logits, ids = routed(9)
    expected, mask = balance_loss(logits[:5], ids[:5]), torch.arange(9) < 5
    logits.data[5:] = torch.nan
    for loss in (balance_loss(logits, ids, mask), balance_loss(logits, ids.where(mask[:, None], -1))):
        torch.testing.assert_close(loss, expected)
        assert gradient(loss, logits).isfinite().all()
    assert balance_loss(logits, ids, torch.zeros(9)) == balance_loss(logits[:0], ids[:0]) == 0


def test_null_experts_are_one_pool_and_scores_add_up_to_one():
    scores = torch.tensor([[0.2, 0.1, 0.4, 0.1], [0.1, 0.1, 0.2, 0.1]])
    ids = torch.tensor([[2, 0], [2, 1]])
    # f = (1/2, 1/2, 1, 0), pooled to 1/2 each; p = (0.225, 0.1625, 0.45, 0.1625).
    assert balance_loss(scores.logit(), ids, score="sigmoid").item() == pytest.approx(2.575)
    assert balance_loss(scores.logit(), ids, score="sigmoid", null_experts=2).item() == pytest.approx(2)


def test_counts_add_up_over_a_step_and_then_start_again():
    balance, batches = GlobalBalance(steps=2), [routed(tokens) for tokens in (5, 9, 4, 3)]
    losses = [balance(*batch) for batch in batches[:3]]
    shares = torch.cat([ids for _, ids in batches[:2]]).flatten().bincount(minlength=E) / 14
    torch.testing.assert_close(losses[1], E * shares @ batches[1][0].softmax(-1).mean(0))
    torch.testing.assert_close(losses[2], balance_loss(*batches[2]))
    torch.testing.assert_close(balance.eval()(*batches[3]), balance_loss(*batches[3]))
    balance.train().reset()
    torch.testing.assert_close(balance(*batches[3]), balance_loss(*batches[3]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_counts_a_batch_once(reentrant):
    plain, repeated = GlobalBalance(steps=3), GlobalBalance(steps=3)
    for logits, ids in [routed(7) for _ in range(4)]:
        checkpoint(repeated, logits, ids, use_reentrant=reentrant).backward()
        torch.testing.assert_close(logits.grad, gradient(plain(logits, ids), logits))


def _spread_over_ranks(group):
    (logits, ids), rank = routed(20), dist.get_rank(group)
    own = [slice(0, 13), slice(13, 13), slice(13, 20)][rank]
    balance = GlobalBalance(2, group)
    loss = balance(logits[own], ids[own])
    both = torch.cat((gradient(loss, logits).flatten(), loss.detach()[None])) / 3
    dist.all_reduce(both, group=group)
    whole = balance_loss(logits, ids)
    torch.testing.assert_close(both, torch.cat((gradient(whole, logits).flatten(), whole.detach()[None])))

    others, other_ids = routed(3, 4)
    shares = torch.cat((ids, other_ids.flatten(0, 1))).flatten().bincount(minlength=E) / 32
    torch.testing.assert_close(
        balance(others[rank], other_ids[rank]), E * shares @ others[rank].softmax(-1).mean(0)
    )
    return rank


def test_the_mean_over_uneven_ranks_is_the_loss_of_the_whole_batch():
    assert on_ranks(3, _spread_over_ranks) == [0, 1, 2]


def test_bad_arguments():
    logits, ids = routed(4)
    layer = MoE(*cases.weights(), K)
    for message, call in {
        "logits must be one layer's": lambda: balance_loss((logits, logits), ids),
        "logits must be floats": lambda: balance_loss(ids, logits),
        "ids must be int": lambda: balance_loss(logits, logits),
        "ids must have one row": lambda: balance_loss(logits, ids[1:]),
        "mask": lambda: balance_loss(logits, ids, torch.ones(5)),
        "score": lambda: balance_loss(logits, ids, score="tanh"),
        "null_experts": lambda: balance_loss(logits, ids, null_experts=E),
        "steps": lambda: GlobalBalance(0),
        "std": lambda: NoisyTopK(layer, -1),
        "with a router": lambda: NoisyTopK(MoE(None, *cases.weights()[1:], K)),
        "x must be": lambda: NoisyTopK(layer)(torch.zeros(2, 3)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_noise_follows_the_seed_and_stops_in_eval_mode(backend):
    layer, x = MoE(*cases.weights(16, 8), K, **cases.every_option(16, 8, 8)), torch.randn(12, 16)
    noisy, outputs = NoisyTopK(layer, 2.0), ["logits", "ids"]
    clean, clean_logits, clean_ids = layer(x, outputs=outputs)
    torch.manual_seed(3)
    y, logits, ids = noisy(x, outputs=outputs)
    torch.manual_seed(3)
    torch.testing.assert_close(logits, clean_logits + 2 * torch.randn(12, 8))
    assert not torch.equal(ids, clean_ids) and torch.equal(y, layer(x, logits=logits))
    assert torch.equal(noisy.eval()(x), clean)


def test_gradients_reach_the_router_and_the_learned_noise():
    layer, x = MoE(*cases.weights(), K).requires_grad_(), torch.randn(12, 64)
    noisy, valid = NoisyTopK(layer, learned=True), torch.tensor(10)
    leaves = layer.router, noisy.noise_router
    noisy.noise_router.data.normal_(0, 0.1)

    def by_hand(x, valid):
        spread = torch.nn.functional.softplus(x @ noisy.noise_router.T)
        return layer(x, logits=x @ layer.router.T + torch.randn(12, 8) * spread, valid=valid)

    def found(run, x):
        torch.manual_seed(1)
        return torch.autograd.grad(run(x, valid=valid).square().sum(), leaves)

    expected = found(by_hand, x)
    x[10:] = torch.nan
    for run in (
        noisy,
        torch.compile(noisy, fullgraph=True, backend="aot_eager"),
        lambda x, valid: checkpoint(noisy, x, valid=valid, use_reentrant=False),
    ):
        torch.testing.assert_close(found(run, x), expected)


def test_the_losses_compile():
    logits, ids = routed(9)
    expected = gradient(balance_loss(logits, ids), logits)
    for run in (
        torch.compile(balance_loss, fullgraph=True, backend="aot_eager"),
        torch.compile(GlobalBalance(), backend="aot_eager"),
    ):
        torch.testing.assert_close(gradient(run(logits, ids), logits), expected)


@pytest.fixture
def run_script(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[2] / script), run_name="__main__")
        return capsys.readouterr().out

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def test_the_example(run_script, tmp_path):
    pytest.importorskip("matplotlib")
    output = run_script("examples/train.py", "--steps", 150, "--plot", tmp_path / "load.png")
    none, micro, whole = (
        [float(n) for n in re.findall(r"\d\.\d+", line)] for line in output.splitlines()[:3]
    )
    assert none[1] > 1.4 > max(micro[1], whole[1]), "both losses even out the load"
    assert whole[2] > micro[2] and whole[0] < micro[0], "the global one lets experts specialise"
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_later_calls_overtake_keeps_its_counts_or_is_refused(reentrant):
    batches = (torch.randn(2, 12, 6) + 2 * torch.eye(6)[:2, None]).requires_grad_()

    def gradient(call):
        balance, batches.grad = GlobalBalance(steps=2), None
        sum(call(balance, logits, logits.topk(2).indices) for logits in batches).backward()
        return batches.grad

    def checkpointed(*arguments):
        return checkpoint(*arguments, use_reentrant=reentrant)

    if reentrant:
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            gradient(checkpointed)
    else:
        torch.testing.assert_close(gradient(checkpointed), gradient(lambda balance, *rest: balance(*rest)))
