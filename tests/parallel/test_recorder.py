"""`Recorder` and `Recording`, against counts made by plain loops."""

import copy
import itertools
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fused_moe
from fused_moe.parallel import Recorder, Recording
from tests.support import cases

EXPERTS = 8


class Stack(nn.Module):
    def __init__(self, layers=3, dtype=torch.float32):
        super().__init__()
        self.layers = nn.ModuleList(fused_moe.MoE(*cases.weights(dtype=dtype), 2) for _ in range(layers))

    def forward(self, x, **inputs):
        for layer in self.layers:
            x = x + layer(x, **inputs)
        return x

    def routes(self, x):
        found = []
        for layer in self.layers:
            y, ids = layer(x, outputs=["ids"])
            x = x + y
            found.append(ids.flatten(0, -2).cpu())
        return torch.stack(found)


def nonzero(table):
    return {tuple(cell): int(table[tuple(cell)]) for cell in table.nonzero().tolist()}


def assert_counts(recording, routes):
    """routes [layers, tokens, k], in which every token has an expert."""
    counts, together, successive = Counter(), Counter(), Counter()
    for token in routes.transpose(0, 1).tolist():
        chosen = [[expert for expert in row if expert >= 0] for row in token]
        for layer, row in enumerate(chosen):
            counts.update((layer, expert) for expert in row)
            together.update((layer, a, b) for a in row for b in row if a != b)
        for layer, (row, following) in enumerate(itertools.pairwise(chosen)):
            successive.update((layer, a, b) for a in row for b in following)
    assert nonzero(recording.counts) == counts
    assert nonzero(recording.together) == together
    assert nonzero(recording.successive) == successive
    assert recording.routes.sort().values.tolist() == routes.sort().values.tolist()


def test_counts_real_tokens_and_changes_no_result(backend):
    model, x = Stack(2), torch.randn(7, 64)
    routes, y = model.routes(x), model(x)
    with Recorder(model) as recorder:
        assert torch.equal(model(x), y)
        model(x, valid=torch.tensor(3))
        model(x[:0])
    model(x)
    assert_counts(recorder.recording(), torch.cat([routes, routes[:, :3]], 1))


def test_empty_slots_do_not_count_and_outputs_stay_as_asked():
    layer, x = Stack(1).layers[0], torch.randn(4, 64)
    given = {"ids": torch.tensor([[1, -1], [-1, -1], [EXPERTS, 2], [3, 3]]), "weights": torch.ones(4, 2)}
    with Recorder(layer) as recorder:
        for outputs in (["weights"], ["ids", "weights"], ["weights", "ids"]):
            recorder.reset()
            results = layer(x, outputs=outputs, **given)
            assert [each.is_floating_point() for each in results[1:]] == [name != "ids" for name in outputs]
        with pytest.raises(ValueError, match="not one string"):
            layer(x, outputs="weights")
    assert_counts(recorder.recording(), torch.tensor([[[1, -1], [-1, 2], [3, 3]]]))


def test_null_experts_have_no_place_and_do_not_count():
    router, *matrices = cases.weights()
    layer, x = (
        fused_moe.MoE(torch.cat([router, -router[:2]]), *matrices, 3, null_experts=2),
        torch.randn(30, 64),
    )
    with Recorder(layer) as recorder:
        layer(x)
    chosen = (x @ layer.router.T).topk(3).indices.flatten().bincount()
    assert chosen[EXPERTS:].any() and recorder.recording().counts.tolist() == [chosen[:EXPERTS].tolist()]


def test_it_leaves_nothing_behind_and_draws_no_random_number():
    model, x = Stack(), torch.randn(9, 64)
    before, state = [set(vars(module)) for module in model.modules()], torch.get_rng_state()
    with pytest.raises(KeyError), Recorder(model, sample=4) as recorder:
        model(x)
        recorder.recording()
        raise KeyError
    assert [set(vars(module)) for module in model.modules()] == before
    assert torch.equal(torch.get_rng_state(), state)


def test_a_copy_made_meanwhile_runs_its_own_weights():
    model, x = Stack(1), torch.randn(2, 64)
    with Recorder(model):
        twin = copy.deepcopy(model)
    twin.layers[0].down.zero_()
    assert torch.equal(twin(x), x)


@pytest.mark.parametrize("batch", [100, 10_000])
def test_the_sample_is_uniform_in_order_and_the_same_in_all_layers(batch):
    model = nn.ModuleList(fused_moe.MoE(*cases.weights(2, 2, 100), 2) for _ in range(2))
    numbers = torch.arange(10_000)
    ids = torch.stack([numbers // 100, numbers % 100], 1)
    with Recorder(model, sample=1000) as recorder:
        for part in ids.split(batch):
            for layer in model:
                layer(torch.ones(batch, 2), ids=part, weights=torch.ones(batch, 2))
    recording = recorder.recording()
    first, second = recording.routes.long()
    kept = first[:, 0] * 100 + first[:, 1]
    assert torch.equal(first, second) and len(kept) == 1000 and (kept.diff() > 0).all()
    for tenths in (kept // 1000, kept % 10):
        assert (tenths.bincount() - 100).abs().max() < 35
    assert recording.counts.tolist() == [[200] * 100] * 2


class Masked(Stack):
    def forward(self, inputs_embeds, attention_mask, past_key_values=None):
        return super().forward(inputs_embeds)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.add(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("size", [(1, 5), (1, 1, 5, 9)])
def test_it_never_waits_for_the_device(size):
    model, cache = Masked(2), SimpleNamespace(get_query_offset=lambda: torch.tensor(2))
    with Recorder(model) as recorder, Ops() as ops:
        model(torch.randn(1, 5, 64), torch.ones(size, dtype=torch.bool), cache)
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    # Indexing has the second tag only for the sake of boolean indices.
    assert {op for op in ops.seen if waits & set(op.tags)} <= {torch.ops.aten.index.Tensor}
    assert recorder.recording().counts.sum() == 20


@pytest.mark.parametrize(("cached", "unused"), [(0, 0), (3, 0), (0, 4), (3, 4)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("additive", [False, True])
def test_a_4d_mask_hides_padding_on_either_side(cached, unused, causal, additive):
    model, x = Masked(2), torch.randn(2, 5, 64)
    real = torch.tensor([[1, 1, 0, 1, 0], [0, 1, 1, 0, 0]]).bool()
    keys = torch.cat([torch.ones(2, cached), real, torch.zeros(2, unused)], 1).bool()
    mask = keys[:, None, None].expand(-1, 1, 5, -1)
    mask = mask.tril(cached) if causal else mask
    mask = torch.where(mask, 0.0, -1e9) if additive else mask
    with Recorder(model) as recorder:
        model(x, mask, SimpleNamespace(get_query_offset=lambda: cached))
    assert_counts(recorder.recording(), model.routes(x[real]))


@pytest.mark.parametrize(
    "mask", [torch.ones(2, 3), torch.ones(2, 5, 5), object()], ids=["short", "3-D", "other"]
)
def test_a_mask_that_it_cannot_read_is_refused(mask):
    with Recorder(model := Masked(1)), pytest.raises(ValueError, match="cannot tell padding"):
        model(torch.randn(2, 5, 64), mask)


def test_replaying_a_graph_that_was_captured_earlier_is_refused(monkeypatch):
    from tests.support.tiny_models import tiny_model

    class Graph:
        replays = 0

        def capture_begin(self):
            pass

        def replay(self):
            self.replays += 1

    def capture():
        (graph := Graph()).capture_begin()
        with mock.patch("fused_moe.nn.layer.is_capturing", return_value=True):
            model(torch.randn(2, 64))
        return graph

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    model = Stack(1)
    earlier = capture()
    with Recorder(Stack(1)):
        earlier.replay()  # of another model
    with Recorder(model) as recorder:
        (own := capture()).replay()
        with pytest.raises(ValueError, match="captured before it started"):
            earlier.replay()
    earlier.replay()
    with recorder:
        own.replay()
    with Recorder(model), pytest.raises(ValueError, match="captured before it started"):
        own.replay()  # it counts for the other recorder
    with Recorder(tiny_model("granitemoe")), pytest.raises(ValueError, match="captured before it started"):
        earlier.replay()  # it may hold the stock blocks
    assert earlier.replays == own.replays == 2


def test_under_compile_inference_mode_and_checkpointing():
    model, x = Stack(2), torch.randn(5, 64, requires_grad=True)
    routes, compiled = model.routes(x), torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        compiled(x)
        recorder = Recorder(model).start()
        compiled(x)
    torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum().backward()
    recorder.stop()
    with torch.inference_mode():
        compiled(x)
    assert_counts(recorder.recording(), routes.repeat(1, 2, 1))


@pytest.mark.gpu
def test_a_cuda_graph_counts_each_replay():
    with torch.device("cuda"), torch.no_grad():
        model, x = Stack(2, torch.bfloat16), torch.randn(6, 64, dtype=torch.bfloat16)
        graph, routes = torch.cuda.CUDAGraph(), []
        with Recorder(model) as recorder:
            model(x)
            with torch.cuda.graph(graph):
                model(x)
        recorder.reset()
        for _ in range(3):
            routes.append(model.routes(x.normal_()))
            graph.replay()
    assert_counts(recorder.recording(), torch.cat(routes, 1))


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generate_does_not_count_padding(patched, cache, attention):
    from tests.support.tiny_models import tiny_model

    model, prompts = tiny_model("mixtral"), torch.tensor([[5, 6, 7, 8], [0, 0, 9, 3]])
    model.set_attn_implementation(attention)
    settings = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "cache_implementation": cache}
    texts = model.generate(prompts, attention_mask=(prompts != 0).long(), **settings)
    expected = torch.zeros(2, EXPERTS, dtype=torch.int64)
    for text in (texts[0, :-1], texts[1, 2:-1]):
        for layer, logits in enumerate(model(text[None], output_router_logits=True).router_logits):
            expected[layer] += logits.topk(2).indices.flatten().bincount(minlength=EXPERTS)
    if patched:
        fused_moe.patch(model)
    with Recorder(model) as recorder:
        assert torch.equal(model.generate(prompts, attention_mask=(prompts != 0).long(), **settings), texts)
    recording = recorder.recording()
    assert torch.equal(recording.counts, expected)
    assert recording.routes.shape == (2, 10, 2) and recording.successive.sum() == 40


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "gpt_oss", "qwen3_moe", "jamba", "dbrx"])
def test_a_patched_model_gives_the_same_logits(family):
    from tests.support.tiny_models import tiny_model

    model, tokens = tiny_model(family), torch.tensor([[5, 6, 7, 0]])
    blocks = fused_moe.patch(model)
    logits = model(tokens, tokens != 0, use_cache=False).logits
    with Recorder(model) as recorder:
        assert torch.equal(model(tokens, tokens != 0, use_cache=False).logits, logits)
    assert recorder.recording().counts.sum(1).tolist() == [6] * blocks


def test_a_patched_blocks_identity_experts_are_not_recorded():
    from tests.support.tiny_models import tiny_model

    with pytest.raises(ValueError, match=r"identity experts.*patch\(model\) first"):
        Recorder(model := tiny_model("longcat_flash"))
    fused_moe.patch(model)
    with Recorder(model) as recorder:
        model(torch.arange(3, 13)[None])
    assert recorder.recording().experts == model.config.n_routed_experts


def test_refusals():
    mixed = nn.ModuleList(fused_moe.MoE(*cases.weights(experts=count), 2) for count in (4, 8))
    for model, message in ((nn.Linear(2, 2), "has no MoE layer"), (mixed, r"\[4, 8\] experts")):
        with pytest.raises(ValueError, match=message):
            Recorder(model)
    with Recorder(mixed[0]) as recorder:
        with pytest.raises(ValueError, match="no token was recorded"):
            recorder.recording()
        with pytest.raises(ValueError, match="already"):
            recorder.start()
        with pytest.raises(ValueError, match="already"):
            Recorder(mixed[0]).start()


@pytest.fixture
def saved(tmp_path):
    model, x = Stack(), torch.randn(20, 64)
    with Recorder(model) as recorder:
        model(x)
    recorder.recording().save(tmp_path / "recording.safetensors")
    return tmp_path / "recording.safetensors", model.routes(x)


def test_a_file_keeps_everything_and_routes_give_the_same_pairs(saved):
    recording, plain = Recording.load(saved[0]), Recording.from_routes(saved[1], EXPERTS)
    assert_counts(recording, saved[1])
    assert torch.equal(plain.counts, recording.counts)
    for following in (False, True):
        assert torch.equal(plain.pairs(1, following), recording.pairs(1, following))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("counts", lambda each: -each, "negative"),
        ("counts", lambda each: each.float(), "integers"),
        ("routes", lambda each: each + 1, "not among the 8"),
        ("routes", lambda each: None, "has no routes"),
        ("sampled", lambda each: each + 1, "add up"),
        ("successive", lambda each: each[1:], "successive has the shape"),
        ("version", None, "version is '2'"),
    ],
)
def test_a_damaged_file_names_the_cause(saved, name, change, message):
    tensors = {key: change(each) if key == name else each for key, each in load_file(saved[0]).items()}
    path = saved[0].with_name("damaged")
    present = {key: each for key, each in tensors.items() if each is not None}
    save_file(present, path, {"fused_moe_recording": "1" if change else "2"})
    with pytest.raises(ValueError, match=f"damaged: .*{message}"):
        Recording.load(path)


def test_the_heat_map(saved, tmp_path):
    pytest.importorskip("matplotlib")
    recording = Recording.load(saved[0])
    recording.draw(tmp_path / "map.svg", layer=1)
    assert "expert of layer 2" in (tmp_path / "map.svg").read_text()
    with pytest.raises(ValueError, match="layer must be 0 to 2"):
        recording.draw(tmp_path / "map.png", layer=3)
