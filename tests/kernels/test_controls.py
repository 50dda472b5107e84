"""Capacity, null and identity experts, and pruning, in both backends and every schedule."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import fused_moe
from fused_moe import MoE
from fused_moe.config.config import Tile
from fused_moe.runtime import registry
from tests.support import cases, oracle, races

H, WIDTH, E, K = 32, 16, 5, 3
OUTPUTS = ("ids", "weights", "activations", "dropped")
# name: config, tokens, chunk
SCHEDULES = {
    "one token": (cases.FEW, 1, None),
    "few": (cases.FEW, 7, None),
    "direct": (replace(cases.FEW, down=Tile(64, 16, 2), direct=True), 4, None),
    "many": (cases.MANY, 21, None),
    "chunks": (cases.MANY, 23, 8),
}
CONTROLS = {
    "capacity": {"capacity_factor": 0.7},
    "null": {"null_experts": 4},
    "identity": {"identity_experts": 3},
    "prune": {"prune_below": 0.6},
    "prune and renormalise": {"prune_below": 0.6, "prune_renormalize": True},
}


def compare(x, parameters, call=None, **options):
    """Every output against the oracle's, which it returns."""
    y, *others = MoE(*parameters, K, **options)(x, **(call or {}), outputs=OUTPUTS)
    expected = oracle.layer(x, *parameters, K, **options, **(call or {}))
    ids, weights, activations, dropped = others
    assert np.array_equal(oracle.wide(ids).reshape(-1, K), expected["ids"])
    assert (dropped.shape, dropped.dtype, int(dropped)) == ((), torch.int32, expected["dropped"])
    assert np.allclose(oracle.wide(weights).reshape(-1, K), expected["weights"], rtol=1e-4, atol=0)
    cases.assert_close(activations, expected["activations"])
    cases.assert_close(y, expected["y"])
    return expected


def parameters_for(options, dtype=torch.float32):
    return cases.weights(H, WIDTH, E, dtype, cases.weightless(options))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", CONTROLS)
def test_each_control_alone(backend, name, schedule):
    config, tokens, chunk = SCHEDULES[schedule]
    with registry.override(config=config, chunk=chunk):
        expected = compare(torch.randn(tokens, H), parameters_for(CONTROLS[name]), **CONTROLS[name])
    acted = {"capacity": expected["dropped"], "prune": (expected["ids"] < 0).any()}
    assert tokens == 1 or acted.get(name.split()[0], (expected["ids"] >= E).any())


@pytest.mark.parametrize("seed", range(15))
def test_controls_among_other_options(backend, seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    config, tokens, chunk = list(SCHEDULES.values())[seed % len(SCHEDULES)]
    monkeypatch.setattr("fused_moe.reference.layer._CHUNK_BYTES", 3000)
    controls = {name: value for name, value in cases.EVERY_CONTROL.items() if draw.random() < 0.75}
    routed = E + cases.weightless(controls)
    options = cases.every_option(H, WIDTH, E, weightless=cases.weightless(controls))
    options |= {"expert_map": torch.randint(-1, E, (E,)), "weight_on_input": True, "renormalize": False}
    options = {name: value for name, value in options.items() if name != "groups" and draw.random() < 0.5}
    options["prune_renormalize"] = options.get("renormalize", True) and draw.random() < 0.7
    routes = {"ids": torch.randint(-1, routed + 1, (tokens, K)), "weights": torch.randn(tokens, K)}
    call = draw.choice([{}, {"logits": torch.randn(tokens, routed)}, routes])
    call |= draw.choice([{}, {"valid": torch.tensor(draw.randint(tokens // 2, tokens))}])
    call |= draw.choice([{}, {"protect": (torch.rand(2 * tokens) < 0.4)[::2]}])
    with registry.override(config=config, chunk=chunk):
        compare(torch.randn(tokens, H), parameters_for(controls), call, **options, **controls)


def crowded(tokens):
    """Routes that send every token to experts 0, 1 and 2."""
    return {"ids": torch.arange(K).expand(tokens, K), "weights": torch.ones(tokens, K)}


@pytest.mark.parametrize(
    ("tokens", "valid", "factor", "kept"),
    # An even share of 50 tokens is 30 pairs, and in floats 1.1 * 50 * 3 / 5 is above 33.
    [(50, 50, 1.1, 33), (50, 10, 2 / 3, 4), (5, 5, 1, 3), (5, 4, 0.01, 1), (5, 0, 1, 0), (5, 99, 1e30, 5)],
)
def test_overflow_is_the_last_tokens_before_the_padding(backend, tokens, valid, factor, kept):
    layer = MoE(*parameters_for({}), K, capacity_factor=factor)
    with registry.override(chunk=20):
        y, dropped = layer(
            torch.randn(tokens, H), **crowded(tokens), valid=torch.tensor(valid), outputs=["dropped"]
        )
    assert y.any(1).tolist() == [token < kept for token in range(tokens)]
    assert dropped == K * (min(valid, tokens) - kept)


@pytest.mark.parametrize(("tokens", "factor"), [(20, None), (0, 0.5)])
def test_the_default_and_an_empty_call_drop_nothing(backend, tokens, factor):
    layer = MoE(*parameters_for({}), K, capacity_factor=factor)
    y, dropped = layer(torch.randn(tokens, H), **crowded(tokens), outputs=["dropped"])
    assert dropped == 0 and y.any(1).all()


@pytest.mark.parametrize("epsilon", [0, 1e-20])
def test_real_experts_share_the_whole_weight_however_far_null_ones_lead(backend, epsilon):
    lead = 20 if epsilon else 200
    logits = torch.zeros(3, E + K)
    logits[0, E:], logits[1, E + 1 :], logits[2, E], logits[2, 1] = lead, lead, lead, np.log(3)
    layer = MoE(None, *parameters_for({})[1:], K, null_experts=K, epsilon=epsilon)
    y, weights = layer(torch.randn(3, H), logits=logits.requires_grad_(), outputs=["weights"])
    assert torch.allclose(weights, torch.tensor([[0, 0, 0], [0, 0, 1], [0, 0.75, 0.25]]))
    assert not y[0].any() and torch.autograd.grad(y.sum(), logits)[0].isfinite().all()


def lopsided(tokens):
    """Logits that put expert 0 far ahead of experts 1 and 2."""
    return torch.tensor([3.0, 1, 0, -1, -1]).expand(tokens, E)


def test_protected_tokens_keep_their_experts(backend):
    layer, x = MoE(*parameters_for({}), K), torch.randn(2, 3, H)
    logits, protect = lopsided(6).view(2, 3, E), torch.tensor([[True, False, True]])
    whole, before = layer(x, logits=logits, outputs=["weights"])
    y, weights = layer.set_controls(prune_below=0.5)(x, logits=logits, protect=protect, outputs=["weights"])
    assert torch.allclose(y[:, ::2], whole[:, ::2], atol=1e-6)
    assert torch.equal(weights[:, 1], before[:, 1] * torch.tensor([1, 0, 0]))


@pytest.mark.interpreter
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_skipped_experts_are_not_read(schedule):
    config, tokens, chunk = SCHEDULES[schedule]
    layer = MoE(*parameters_for({}), K, prune_below=0.1)

    def experts_read(protect):
        read = set()

        class Watch(races.Race):
            def load(self, pointers, mask, *others, **keywords):
                addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
                for matrix in layer.matrices.values():
                    experts = (addresses.astype(np.int64) - matrix.data_ptr()) // matrix[0].nbytes
                    read.update(experts[(experts >= 0) & (experts < E)].tolist())
                return super().load(pointers, mask, *others, **keywords)

        with registry.override(backend="triton", config=config, chunk=chunk), Watch(0).installed():
            layer(torch.randn(tokens, H), logits=lopsided(tokens), protect=torch.tensor(protect))
        return read

    assert (experts_read(False), experts_read(True)) == ({0, 1}, {0, 1, 2})


@pytest.mark.parametrize("tokens", [2, 20])
@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_quantised_experts(backend, format, tokens):
    controls, x = cases.EVERY_CONTROL, torch.randn(tokens, 128)
    parameters = cases.weights(128, 128, E, weightless=cases.weightless(controls))
    layer = fused_moe.quantize(MoE(*parameters, K, **controls), format)
    floats = fused_moe.dequantize(layer)
    expected = oracle.layer(x, floats.router, floats.gate, floats.up, floats.down, K, **controls)
    cases.assert_close(layer(x), expected["y"])


def test_eight_bit_activations(kernel):
    controls, x = cases.EVERY_CONTROL, torch.randn(40, 64).bfloat16()
    parameters = cases.weights(64, 32, E, x.dtype, cases.weightless(controls))
    layer = fused_moe.quantize(MoE(*parameters, K, **controls), "int8", quantize_activations=True)
    with fused_moe.backend("torch"):
        expected = oracle.wide(layer(x))
    assert 0 < oracle.error(layer(x), expected) < 0.05


@pytest.mark.parametrize("tokens", [3, 24])
def test_identity_experts_are_longcats(backend, tokens):
    from tests.support.tiny_models import randomized, transformers

    config = transformers.LongcatFlashConfig(
        hidden_size=H, expert_ffn_hidden_size=WIDTH, n_routed_experts=E, zero_expert_num=4, moe_topk=K
    )
    block = randomized(transformers.models.longcat_flash.modeling_longcat_flash.LongcatFlashMoE(config))
    gate, up = block.experts.gate_up_proj[: config.n_routed_experts].chunk(2, 1)
    layer = MoE(
        block.router.classifier.weight, gate, up, block.experts.down_proj, config.moe_topk,
        renormalize=False, select_bias=block.router.e_score_correction_bias,
        scale=config.routed_scaling_factor, identity_experts=config.zero_expert_num,
    )  # fmt: skip
    x = torch.randn(tokens, H)
    y, ids = layer(x, outputs=["ids"])
    cases.assert_close(y, oracle.wide(block(x)))
    assert ids.min() < E <= ids.max()


def controlled(**changes):
    return MoE(*parameters_for(cases.EVERY_CONTROL), K, **cases.EVERY_CONTROL | changes)


@pytest.mark.parametrize("changes", [{}, {"capacity_factor": None, "batch_invariant": True}])
def test_controls_are_saved_with_the_layer(changes, tmp_path):
    layer, x, path = controlled(**changes), torch.randn(9, H), tmp_path / "layer.safetensors"
    fused_moe.save(layer, path)
    loaded, part = fused_moe.load(path), fused_moe.load(path, experts=range(E)[::-1])
    assert loaded.options == layer.options and torch.equal(loaded(x), layer(x))
    cases.assert_close(part(x), oracle.wide(layer(x)))


def test_torch_compile(backend):
    layer = controlled()

    def call(x, protect):
        return layer(x, protect=protect, outputs=["dropped", "weights"])

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (4, 11):
        inputs = torch.randn(tokens, H), torch.rand(tokens) < 0.5
        assert all(map(torch.equal, compiled(*inputs), call(*inputs)))


def test_the_balancing_loss_pools_null_experts_and_sees_dropped_pairs():
    layer = MoE(*parameters_for(CONTROLS["null"]), K, null_experts=4, capacity_factor=0.2)
    _, logits, ids = layer(torch.randn(30, H), outputs=["logits", "ids"])
    shares = logits.topk(K).indices.flatten().bincount(minlength=E + 4) / 30
    shares[E:] = shares[E:].mean()
    expected = (E + 4) * shares @ logits.softmax(-1).mean(0)
    assert torch.allclose(fused_moe.balance_loss(logits, ids, null_experts=4), expected)


def test_the_recorder_counts_what_real_experts_are_offered():
    layer, x = controlled(capacity_factor=0.3), torch.randn(30, H)
    with fused_moe.parallel.Recorder(layer) as recorder:
        _, ids = layer(x, outputs=["ids"])
    assert recorder.recording().counts.tolist() == [[int((ids == expert).sum()) for expert in range(E)]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity_factor": 0}, "capacity_factor must be positive"),
        ({"capacity_factor": float("inf")}, "capacity_factor must be a finite number"),
        ({"prune_below": 1.5}, "prune_below must be from 0 to 1"),
        ({"null_experts": -1}, "null_experts must be 0 or a positive integer"),
        ({"identity_experts": 2}, r"router must be \[E, H\], where up sets E = 5, plus 2 null and identity"),
        ({"null_experts": 1, "groups": fused_moe.Groups(2, 1)}, "cannot go with groups"),
        ({"capacity_factor": 1, "batch_invariant": True}, "depends on the other tokens"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        MoE(*parameters_for({}), K, **options)


def test_bad_calls_change_nothing():
    layer, x = controlled(), torch.randn(4, H)
    before = layer.options
    for act, message in [
        (lambda: layer(x, protect=torch.ones(4)), "protect must be torch.bool"),
        (lambda: layer(x, protect=torch.ones(3, dtype=torch.bool)), r"protect must be one boolean or \[4\]"),
        (lambda: layer.set_controls(top_k=1), "a routing control must be one of"),
        (lambda: layer.set_controls(null_experts=0), "router must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            act()
    assert layer.options == before


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 100, 3000])
def test_a_graph_at_a_real_size_follows_its_inputs(kernel, tokens):
    controls = {"capacity_factor": 1.0, "null_experts": 16, "identity_experts": 32, "prune_below": 0.5}
    layer = MoE(*cases.weights(2048, 768, 64, torch.bfloat16, 48), 8, **controls)
    x, logits = torch.randn(tokens, 2048).bfloat16(), torch.randn(tokens, 112)
    call = {"logits": logits, "protect": torch.zeros(tokens, dtype=torch.bool), "valid": torch.tensor(tokens)}
    graph = torch.cuda.CUDAGraph()
    with registry.override(chunk=1024):
        layer(x, **call, outputs=["ids", "dropped"])
        with torch.cuda.graph(graph):
            y, ids, dropped = layer(x, **call, outputs=["ids", "dropped"])
    for valid in (tokens, (2 * tokens + 2) // 3):
        logits.normal_(), call["protect"].bernoulli_(0.3), call["valid"].fill_(valid)
        graph.replay()
        with fused_moe.backend("torch"):
            expected = layer(x, **call, outputs=["ids", "dropped"])
        assert torch.equal(ids, expected[1]) and dropped == expected[2]
        cases.assert_close(y, oracle.wide(expected[0]))
