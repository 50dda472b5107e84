"""`reduce_rank`, against NumPy's singular values."""

import numpy as np
import pytest
import torch

import fused_moe
from tests.support import adapted, cases, oracle
from tests.support import tiny_models as tiny


def build(hidden=96, width=64, dtype=torch.float32, **options):
    return fused_moe.MoE(*cases.weights(hidden, width, 4, dtype), 2, **options)


def test_the_report_gives_the_least_possible_error_and_the_true_bytes():
    layer = build()
    reduced, report = fused_moe.reduce_rank(layer, 16)
    for name, matrices in layer.matrices.items():
        values = np.linalg.svd(oracle.wide(matrices), compute_uv=False) ** 2
        assert report.errors[name] == pytest.approx((values[:, 16:].sum() / values.sum()) ** 0.5, 1e-4)
        assert tiny.error(adapted.merged(reduced, 0)[name], matrices) == pytest.approx(
            report.errors[name], 1e-4
        )
    assert report.bytes_saved == 3 * 4 * (4 * (96 * 64 - 16 * (96 + 64)) - 1)  # less a scale each
    assert report.bytes_after == sum(t.untyped_storage().nbytes() for t in reduced.state_dict().values())
    assert f"saves {report.bytes_saved:,} of" in str(report)


@pytest.mark.parametrize("tokens", [1, 20])
def test_matrices_of_low_rank_lose_nothing(backend, tokens):
    options, x = cases.every_option(96, 64, 4), torch.randn(tokens, 96)
    layer = build(**options)
    for matrix in layer.matrices.values():
        matrix.copy_(
            cases.randn(*matrix.shape[:-1], 13) @ cases.randn(*matrix.shape[:-2], 13, matrix.shape[-1])
        )
    reduced, report = fused_moe.reduce_rank(layer, 13)
    assert len(report.errors) == 6
    assert max(report.errors.values()) < 1e-4
    assert tiny.error(reduced(x), layer(x)) < 1e-4


def test_a_rank_of_hundreds(backend):
    layer = fused_moe.MoE(*cases.weights(640, 576, 2, torch.bfloat16), 1)
    adapted.check(fused_moe.reduce_rank(layer, 260)[0], torch.randn(12, 640).bfloat16())


def test_a_matrix_that_would_not_shrink_stays(backend):
    options = cases.every_option(128, 128, 4, torch.float16)
    layer = fused_moe.quantize(build(128, 128, torch.float16, **options), "int8")
    reduced, report = fused_moe.reduce_rank(layer, 24)
    assert list(report.errors) == ["gate", "up", "down"]
    assert reduced.matrices["shared_up"].format == layer.matrices["shared_up"].format
    adapted.check(reduced, torch.randn(3, 128).half(), options)


def test_it_saves_loads_and_changes_type(tmp_path):
    reduced, x = fused_moe.reduce_rank(build(), 8)[0], torch.randn(5, 96)
    fused_moe.save(reduced, tmp_path / "layer.safetensors")
    assert torch.equal(fused_moe.load(tmp_path / "layer.safetensors")(x), reduced(x))
    halves = [fused_moe.load(tmp_path / "layer.safetensors", experts=held) for held in ([3, 0], [1, 2])]
    assert tiny.error(sum(half(x) for half in halves), reduced(x)) < 1e-5
    adapted.check(reduced.half(), x.half())


def test_what_is_refused():
    layer = build()
    reduced = fused_moe.reduce_rank(layer, 8)[0]
    for call, message in (
        (lambda: fused_moe.reduce_rank(layer, 40), "saves no bytes"),
        (lambda: fused_moe.reduce_rank(layer, 0), "rank must be a positive integer"),
        (lambda: fused_moe.reduce_rank(adapted.with_factors(layer), 8), "has adapters"),
        (lambda: fused_moe.quantize(reduced, "int8"), "cannot be quantised"),
        (lambda: reduced.add_lora(4), "takes no adapters"),
        (reduced.unload_lora, "takes no adapters"),
        (lambda: reduced(torch.randn(1, 96), adapters=torch.tensor(-1)), "takes no adapters"),
        (lambda: fused_moe.parallel.shards.require_known(reduced, layer), "adapters or a reduced rank"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
