"""Placements, their predicted traffic, the solver and `fused-moe place`."""

import itertools
import json
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import fused_moe
from fused_moe.cli.main import main
from fused_moe.parallel import Placement, Recorder, Recording, load_placements, save_placements, search
from fused_moe.parallel.solver import place
from fused_moe.parallel.traffic import predict
from tests.support import cases
from tests.support.ranks import on_ranks


def skewed(layers, tokens, experts, top_k):
    features = torch.randn(tokens, 4)
    logits = features @ torch.randn(layers, 4, experts) + torch.randn(layers, 1, experts)
    return (logits + torch.randn_like(logits)).topk(top_k).indices


@st.composite
def placements(draw):
    nodes, experts = draw(st.integers(1, 3)), draw(st.integers(1, 6))
    size = nodes * draw(st.integers(1, 3))
    holders = [draw(st.sets(st.integers(0, size - 1), min_size=1)) for _ in range(experts)]
    held = [[expert for expert in range(experts) if rank in holders[expert]] for rank in range(size)]
    return Placement([draw(st.permutations(each)) for each in held], nodes)


@given(placements())
def test_a_pair_goes_to_a_nearest_copy_whatever_the_batch(placement):
    size = len(placement.ranks)
    ids, sources = torch.randint(-2, placement.experts + 1, (12, 3)), torch.randint(size, (12,))
    ranks, slots = placement.dispatch(ids, sources)
    for token, source in enumerate(sources.tolist()):
        alone = placement.dispatch(ids[token, None], source)
        assert torch.equal(alone[0][0], ranks[token]) and torch.equal(alone[1][0], slots[token])
        node = [rank * placement.nodes // size for rank in range(size)]
        distance = [(rank != source) + (node[rank] != node[source]) for rank in range(size)]
        for expert, rank, slot in zip(*(each[token].tolist() for each in (ids, ranks, slots)), strict=True):
            if copies := [distance[each] for each in range(size) if expert in placement.ranks[each]]:
                assert (placement.ranks[rank][slot], distance[rank]) == (expert, min(copies))
            else:
                assert rank == slot == -1


def test_copies_share_the_tokens_with_no_host_sync():
    placement = Placement([[0, 1], [0, 2], [0, 3], [4, 5, 6]])
    ids = torch.stack([torch.zeros(600, dtype=torch.int64), torch.arange(600) % 6 + 1], 1)
    assert placement.dispatch(ids, 3)[0][:, 0].bincount().tolist() == [200] * 3
    assert placement.dispatch(ids.to("meta"), 3)[0].shape == ids.shape


def test_the_file_holds_a_physical_to_logical_map(tmp_path):
    path, layers = (
        tmp_path / "placement.json",
        [Placement([[2, 0], [1, 0]], 2), Placement([[0, 1], [2, 1]], 2)],
    )
    save_placements(layers, path)
    content = json.loads(path.read_text())
    assert content["physical_to_logical_map"] == [[2, 0, 1, 0], [0, 1, 2, 1]]
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(json.dumps(content, indent=2), encoding)
        assert load_placements(path) == layers
    for change, message in (
        ({"version": 2}, "version is 2"),
        ({"slots": [2, 1]}, "do not add up"),
        ({"nodes": 3}, "nodes must divide"),
        ({"physical_to_logical_map": [[0, 0, 1, 2]]}, "twice"),
        ({"physical_to_logical_map": [[0, 1, 0, 3]]}, r"no rank holds the experts \[2\]"),
        ({"physical_to_logical_map": [[0, 1, 2, 3.0]]}, "Expected `int`.*physical_to_logical_map"),
        ({"physical_to_logical_map": [[0, 1, 2, 3], [0, 1, 2, 0]]}, r"\[3, 4\] experts"),
    ):
        path.write_text(json.dumps(content | change))
        with pytest.raises(ValueError, match=message):
            load_placements(path)


def _run_and_record(group, layers, sample):
    """The rows that really enter the all-to-all, the pairs that arrive, and the recording."""
    from fused_moe.parallel import experts

    rank = dist.get_rank(group)
    model = torch.nn.ModuleList(
        fused_moe.ExpertParallel(fused_moe.MoE(*cases.weights(), 3), group, each) for each in layers
    )
    x = torch.randn(4, 40, 64)[rank, : (40, 0, 25, 7)[rank]]
    sent, computed, exchange, run = [], [], dist.all_to_all_single, experts.run

    def watch_exchange(output, rows, received=None, sizes=None, **keywords):
        if rows.dtype == torch.uint8:
            sent.append(sizes)
        return exchange(output, rows, received, sizes, **keywords)

    def watch_run(options, tensors):
        if "ids" in tensors:
            slots = tensors.get("expert_map", torch.arange(len(tensors["up"])))
            computed.append(int(torch.isin(tensors["ids"], (slots >= 0).nonzero()).sum()))
        return run(options, tensors)

    with pytest.MonkeyPatch.context() as patch, Recorder(model, sample) as recorder:
        patch.setattr(dist, "all_to_all_single", watch_exchange)
        patch.setattr(experts, "run", watch_run)
        for layer in model:
            x = x + layer(x)
    return sent, computed, {name: each.numpy() for name, each in vars(recorder.recording()).items()}


def _measured(layers, sample=100):
    sent, computed, recordings = zip(*on_ranks(4, _run_and_record, layers, sample), strict=True)
    for name, values in recordings[0].items():
        assert all(np.array_equal(values, other[name]) for other in recordings)
    recording = Recording(**{name: torch.from_numpy(each) for name, each in recordings[0].items()})
    return torch.tensor(sent).transpose(0, 1), torch.tensor(computed).T, recording


@pytest.mark.parametrize(("nodes", "replicas"), [(1, 0), (1, 3), (2, 8)])
def test_the_prediction_is_what_expert_parallel_does(nodes, replicas):
    sent, computed, recording = _measured([Placement.contiguous(8, 4, nodes)] * 2)
    assert recording.counts.sum(1).tolist() == [72 * 3] * 2 and recording.successive.sum() == 72 * 9
    solution = place(recording, 4, nodes, replicas=replicas, seconds=1)
    assert len(solution.placements[0].physical_to_logical) == 8 + replicas
    assert solution.after is not solution.before
    measured = (sent, computed), _measured(solution.placements)[:2]
    for prediction, (sent, computed) in zip((solution.before, solution.after), measured, strict=True):
        assert torch.equal(prediction.sent, sent)
        assert torch.allclose(prediction.loads, computed.double())
        assert prediction.between_ranks == sent.sum() - sent.diagonal(dim1=1, dim2=2).sum()
        assert prediction.between_nodes == (nodes - 1) * (sent[:, :2, 2:].sum() + sent[:, 2:, :2].sum())


def test_ranks_share_the_sample_by_their_tokens():
    recording = _measured([Placement.contiguous(8, 4)], sample=18)[2]
    assert recording.sampled.tolist() == [10, 0, 6, 2] and (recording.routes >= 0).all()
    assert recording.counts.sum() == 72 * 3


def test_successive_traffic_counts_pairs_on_different_ranks():
    ids = skewed(3, 50, 8, 2)
    layers = [Placement(torch.randperm(8).view(4, 2).tolist(), 2) for _ in ids]
    homes = [{expert: rank for rank, held in enumerate(each.ranks) for expert in held} for each in layers]
    hops = [
        (homes[layer][a], homes[layer + 1][b])
        for layer, token in itertools.product(range(2), range(50))
        for a, b in itertools.product(*ids[layer : layer + 2, token].tolist())
    ]
    prediction = predict(Recording.from_routes(ids, 8), layers, "successive")
    assert prediction.between_ranks == sum(a != b for a, b in hops)
    assert prediction.between_nodes == sum(a // 2 != b // 2 for a, b in hops)


def test_each_table_prices_cycles_exactly():
    random = np.random.default_rng(0)
    used = np.array([random.permutation(25)[:3] for _ in range(200)])  # 24 is an empty slot
    prices, values, loads = random.random((24, 6)), random.random((24, 3)), random.random(24)

    def excess(ranks):
        return np.maximum(np.bincount(ranks, loads) - 2, 0)

    for cost, total in (
        (search.Visits(used, 24, 2), lambda ranks: 2 * sum(len(set(ranks[row[row < 24]])) for row in used)),
        (search.linear(prices), lambda ranks: prices[range(24), ranks].sum()),
        (search.squares(values), lambda ranks: sum((values[ranks == r].sum(0) ** 2).sum() for r in range(6))),
        (search.overload(loads, 2, 3), lambda ranks: 3 * (excess(ranks) + 10 * excess(ranks) ** 2).sum()),
    ):
        ranks = np.arange(24) % 6
        for length in (2, 3, 2, 6, 2, 4):
            movers = np.array(
                [random.choice(np.flatnonzero(ranks == r)) for r in random.permutation(6)[:length]]
            )
            after = search.moved(ranks, moves := (movers, np.roll(movers, 1)))
            assert cost(ranks)[moves].sum() == pytest.approx(total(after) - total(ranks))
            ranks = after


def test_the_integer_program_finds_a_cycle_that_no_swap_does():
    ranks, prices = np.arange(3), np.array([[1, 0, 9], [9, 1, 0], [0, 9, 1.0]])
    costs, deadline = [search.rules(np.arange(3), 3), search.linear(prices)], time.monotonic() + 60
    assert search.descend(ranks, costs, deadline, [search.swaps]).tolist() == [0, 1, 2]
    assert search.descend(ranks, costs, deadline, [search.cycles]).tolist() == [1, 2, 0]


@pytest.mark.parametrize("seed", range(3))
def test_a_small_layer_gets_the_best_placement_within_the_tolerance(seed):
    torch.manual_seed(seed)
    ids = skewed(1, 200, 9, 3)

    def judge(homes):
        ranks = np.array(homes)[ids[0].numpy()]
        return np.bincount(ranks.ravel()).max() / 200, (np.diff(np.sort(ranks)) != 0).sum() + 200

    every = [judge(homes) for homes in set(itertools.permutations([0, 1, 2] * 3))]
    limit = min(min(every)[0] + 0.1, judge(np.arange(9) // 3)[0])
    placement = place(Recording.from_routes(ids, 9), 3, tolerance=0.1).placements[0]
    imbalance, visits = judge(np.argsort(placement.physical_to_logical) // 3)
    assert imbalance <= limit + 0.05
    assert visits <= min(visits for imbalance, visits in every if imbalance <= limit)


def test_it_finds_planted_teams():
    teams = torch.stack([torch.randperm(32).view(8, 4) for _ in range(3)])
    recording = Recording.from_routes(teams.repeat(1, 20, 1))
    for placement, planted in zip(place(recording, 8, seconds=3).placements, teams.tolist(), strict=True):
        assert set(map(frozenset, placement.ranks)) == set(map(frozenset, planted))
    solution = place(recording, 8, 2, objective="successive", seconds=3)
    assert solution.after.between_ranks == 0 < solution.before.between_ranks


def test_a_hot_expert_is_copied_to_each_node():
    ids = torch.stack([torch.zeros(700, dtype=torch.int64), torch.arange(700) // 4 % 14 + 1], 1)
    solution = place(Recording.from_routes(ids[None]), 4, 2, replicas=1, seconds=1)
    assert [rank // 2 for rank, held in enumerate(solution.placements[0].ranks) if 0 in held] == [0, 1]
    assert solution.after.between_nodes < 0.7 * solution.before.between_nodes
    assert solution.after.imbalance < 0.65 * solution.before.imbalance


def test_it_parts_experts_whose_load_rises_together():
    """Two topics take turns. Traffic alone would give each a rank, and leave the other rank idle."""
    ids = torch.rand(2048, 4).topk(2).indices + 4 * (torch.arange(2048)[:, None] // 256 % 2)
    recording = Recording.from_routes(torch.tensor([0, 1, 2, 4, 3, 5, 6, 7])[ids[None]])
    (placement,) = place(recording, 2, seconds=1).placements
    assert predict(Recording.from_routes(recording.routes[:, :256], 8), [placement]).imbalance < 1.6


@settings(max_examples=40)
@given(st.data())
def test_it_is_never_worse_than_contiguous(data):
    nodes, experts = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 12))
    size, top_k = nodes * data.draw(st.integers(1, 4)), data.draw(st.integers(1, min(experts, 3)))
    replicas = data.draw(st.just(0) | st.integers(0, experts * (size - 1)))
    objective = data.draw(st.sampled_from(["together", "successive"]))
    ids = skewed(2, data.draw(st.sampled_from([1, 30, 600])), experts, top_k)
    ids[data.draw(st.sampled_from([(slice(0),), (1,), (0, slice(1, None, 2), 0)]))] = -1
    recording, seconds = Recording.from_routes(ids, experts), data.draw(st.sampled_from([0.001, 0.15]))
    placed = place(recording, size, nodes, replicas=replicas, objective=objective, seconds=seconds).placements
    contiguous = [Placement.contiguous(experts, size, nodes)] * 2
    before, after = (predict(recording, each, objective) for each in (contiguous, placed))
    assert len({tuple(map(len, each.ranks)) for each in placed}) == 1
    assert after.imbalance.mean() <= before.imbalance.mean() + 1e-8
    assert replicas or (after.imbalance <= before.imbalance + 1e-8).all()
    assert after.cost <= before.cost or after.imbalance.mean() < before.imbalance.mean()


def test_it_keeps_the_time_limit_at_deepseeks_size():
    recording = Recording.from_routes(skewed(58, 2048, 256, 8), 256)
    start, spent = time.monotonic(), time.process_time()
    solution = place(recording, 32, 4, replicas=32, seconds=4)
    # On a busy machine the process may not get its 4 seconds.
    assert min(time.monotonic() - start, time.process_time() - spent) < 4
    assert solution.after.imbalance.mean() < 0.6 * solution.before.imbalance.mean()
    assert solution.after.between_nodes < solution.before.between_nodes


@pytest.fixture
def routes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({name: skewed(2, 100, 8, 2).short() for name in "ab"}, "routes")
    return Recording.load("routes", 8)


def test_the_limit_covers_the_reading_of_the_recording(routes, monkeypatch):
    given = []

    def hurried(*call, seconds, **keywords):
        given.append(seconds)
        return place(*call, seconds=0.01, **keywords)

    monkeypatch.setattr("fused_moe.parallel.solver.place", hurried)
    monkeypatch.setattr(Recording, "load", lambda *_: time.sleep(0.2) or routes)
    assert main(["place", "routes", "--gpus", "2", "--time-limit", "400"]) == 0
    assert 300 < given[0] <= 399.8


def test_the_command_prints_what_it_wrote(routes, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    routes.save("recording")
    for source in ("routes --experts 8 --heatmap map.png", "recording"):
        assert (
            main(f"place {source} --gpus 4 --nodes 2 --replicas 4 --time-limit 1 --out p.json".split()) == 0
        )
        after = predict(routes, load_placements("p.json"))
        lines = capsys.readouterr().out.splitlines()
        printed = [float(line.split()[-1]) for line in lines if "/ mean" in line or "between" in line]
        figures = after.imbalance.mean(), after.imbalance.max(), after.between_ranks, after.between_nodes
        assert printed == pytest.approx(list(map(float, figures)), abs=1e-3)
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing --gpus 2", "there is no file missing"),
        ("notes --gpus 2", "not a safetensors file"),
        ("routes --gpus 0", "1 to 1024 ranks"),
        ("routes --gpus 4 --nodes 3", "nodes must divide"),
        ("routes --gpus 2 --replicas 9", "replicas must be 0 to"),
        ("routes --gpus 2 --experts 4", "there are 4 experts"),
        ("routes --gpus 2 --time-limit nan", "positive number"),
        ("routes --gpus 2 --time-limit inf", "positive number"),
        ("routes --gpus 2 --tolerance -1", "tolerance"),
        ("routes --gpus 2 --out routes", "not overwriting"),
        ("routes --gpus 2 --out nowhere/p.json", "no writable folder"),
        ("routes --gpus 2 --heatmap notes", "suffix"),
    ],
)
def test_the_command_refuses_and_loses_nothing(routes, tmp_path, capsys, arguments, message):
    (tmp_path / "notes").write_text("notes")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["place", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("library", ["scipy", "matplotlib"])
def test_the_command_says_what_to_install(routes, monkeypatch, capsys, library):
    monkeypatch.setitem(sys.modules, library, None)
    picture = ["--heatmap", "map.png"] * (library == "matplotlib")
    assert main(["place", "routes", "--gpus", "2", *picture]) == 2
    assert f"pip install {library}" in capsys.readouterr().err


def test_importing_the_package_loads_neither_library():
    code = "import sys, fused_moe; assert not {'scipy', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
