"""Every MoE block of the installed transformers: `patch` matches the stock class, or refuses it by name."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

from fused_moe import patch
from tests.support.tiny_models import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    Ops,
    error,
    first,
    randomized,
    tiny_config,
    transformers,
)

# By the model's folder. Every other block of a language model must become one launch.
EXPERTS_ONLY = {
    "axk1", "diffusion_gemma", "ernie4_5_vl_moe", "gemma4", "hy_v4", "hy_v4_vl", "inkling", "kolibri1",
    "kolibri1_1", "openai_privacy_filter", "phimoe", "zaya",
}  # fmt: skip
REFUSED = {
    **dict.fromkeys(("ergo", "muse_spark"), "has_post_expert_norm"),
    **dict.fromkeys(("inkling2", "inkling2_loop"), "SoftcappedSwiGLU"),
    **dict.fromkeys(("nllb_moe", "switch_transformers", "vitpose_backbone"), "does not stack"),
    "jetmoe": "no module named experts",
}
if transformers.__version__.startswith("5.17."):
    REFUSED["aria"] = "does not stack"
_HOLDS_EXPERTS = re.compile(rb"self\.experts = |self\.input_linear = \w+Experts\(")


def block_classes():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if b"xperts" in (source := path.read_bytes()):
            for body in filter(_HOLDS_EXPERTS.search, source.split(b"\nclass ")[1:]):
                name = body.split(b"(")[0].decode()
                if not name.endswith("Attention"):  # JetMoE's holds a block
                    yield path.parent.name, name


def tiny_block(folder, name):
    kind = getattr(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), name)
    configs = vars(importlib.import_module(f"transformers.models.{folder}.configuration_{folder}")).values()
    own = [each for each in configs if isinstance(each, type) and f".{folder}." in each.__module__]
    sparse = [
        each for each in own if any(map(re.compile("expert|ffn_config").search, each.__dataclass_fields__))
    ]
    part = next((word for word in ("Vision", "Talker") if word in name), "")
    fitting = [each for each in sparse if part in each.__name__ and (part or "Vision" not in each.__name__)]
    config = tiny_config(fitting[-1] if folder == "dbrx" else fitting[0])
    config._experts_implementation = "eager"
    known = {"layer_idx": 1, "intermediate_size": 16, "ffn_dim": 16}
    return randomized(
        kind(config, **{key: known[key] for key in inspect.signature(kind).parameters if key in known})
    )


def run(block, x):
    """Gemma's block is a whole decoder layer, so there only the experts are called."""
    if hasattr(block, "self_attn"):
        weights, ids = x[0, :, :EXPERTS].topk(TOP_K)
        return block.experts(x[0], ids, weights)
    return first(block(x))


@pytest.mark.parametrize(("folder", "name"), list(block_classes()))
def test_a_block_matches_or_is_refused_by_name(folder, name):
    stock, x = tiny_block(folder, name), 2 * torch.randn(1, 12, HIDDEN)
    block = copy.deepcopy(stock)
    if folder in REFUSED:
        with pytest.raises(ValueError, match=f"cannot patch {name}.*{REFUSED[folder]}"):
            patch(block)
        return
    patched, whole = patch(block), folder not in EXPERTS_ONLY and "Vision" not in name
    assert patched.whole == [name] * whole, patched.experts_only
    with Ops() as ops:
        actual = run(block, x)
    assert ops.names.count("fused_moe::layer") == 1
    assert ops.names == ["fused_moe::layer"] or not whole
    assert error(actual, run(stock, x)) < 1e-5
