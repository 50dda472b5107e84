"""Adapters on a quantised model. The oracle is PEFT on a stock model that has the dequantised weights."""

import copy

import pytest
import torch

import fused_moe
from tests.support.ranks import on_ranks
from tests.support.tiny_models import block_of, error, transformers
from tests.support.whole_models import IDS, logits, quantized, wide_model

peft = pytest.importorskip("peft")
TARGETS = dict(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **TARGETS | options))


def stock_twin(model):
    twin = copy.deepcopy(model)
    fused_moe.unpatch(twin)
    return twin


def gradients(model, ids=IDS):
    model(ids, labels=ids).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_gradients(family):
    ours = quantized(wide_model(family))
    theirs, ours = (gradients(adapted(each, init_lora_weights=False)) for each in (stock_twin(ours), ours))
    assert len(ours) == 12 and ours.keys() == theirs.keys()
    assert max(error(ours[name], theirs[name]) for name in ours) < 1e-3


def test_trainer_resumes_and_the_adapter_loads_and_merges(tmp_path):
    base = quantized(wide_model())

    def train(folder, **how):
        model = adapted(copy.deepcopy(base))
        arguments = transformers.TrainingArguments(
            tmp_path / folder, max_steps=4, save_steps=2, logging_steps=1, learning_rate=1e-2, use_cpu=True,
            per_device_train_batch_size=1, gradient_checkpointing=True, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS]
        )
        trainer.train(**how)
        return model.eval(), [each["loss"] for each in trainer.state.log_history if "loss" in each]

    model, losses = train("whole")
    assert sum(losses[2:]) < sum(losses[:2])
    resumed, again = train("resumed", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2"))
    expected = logits(model)
    assert again == losses and torch.equal(logits(resumed), expected)
    assert error(logits(base), expected) > 0.02
    stock = peft.PeftModel.from_pretrained(stock_twin(base), tmp_path / "whole/checkpoint-4")
    assert error(logits(stock), expected) < 1e-4
    assert error(logits(stock.merge_and_unload()), expected) < 1e-4
    native = copy.deepcopy(base)
    native.load_adapter(str(tmp_path / "whole/checkpoint-4"))
    assert error(logits(native), expected) < 1e-4
    native.save_pretrained(tmp_path / "native")
    assert (
        error(logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "native")), expected)
        < 1e-4
    )
    for safe in (False, True):
        with pytest.raises(ValueError, match=r"fused_moe\.dequantize"):
            model.merge_and_unload(safe_merge=safe)
    assert error(logits(fused_moe.dequantize(model).merge_and_unload()), expected) < 1e-4


def test_what_only_peft_can_run():
    ours = quantized(wide_model())
    theirs, ours = (adapted(each, init_lora_weights=False) for each in (stock_twin(ours), ours))
    for model in (theirs, ours):
        torch.manual_seed(2)
        model.add_adapter("second", peft.LoraConfig(r=2, init_lora_weights=False, **TARGETS))
        model.base_model.set_adapter(["default", "second"])
    with pytest.warns(RuntimeWarning, match="several adapters"):
        assert error(logits(ours), logits(theirs)) < 1e-4
    assert "up_uint4_codes" in dict(block_of(ours).experts.get_base_layer().named_parameters())


def sharded_step(group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh, errors = DeviceMesh.from_group(group, "cpu"), []
    for build in (
        lambda model: adapted(quantized(model), init_lora_weights=False),
        lambda model: model.requires_grad_(),
    ):
        whole, model = (build(wide_model()) for _ in range(2))
        fused_moe.patch(model)
        expected = gradients(whole)
        for index in range(2):
            fully_shard(block_of(model, index).experts, mesh=mesh)
        fully_shard(model, mesh=mesh)
        held = sum(each.to_local().nbytes for each in block_of(model).experts.parameters())
        assert 2 * held == sum(each.nbytes for each in block_of(whole).experts.parameters())
        found = gradients(model, IDS[group.rank()][None])
        errors += [error(found[name].full_tensor(), expected[name]) for name in expected]
    return max(errors)


@pytest.mark.slow
def test_fsdp2_with_the_experts_sharded_on_their_own():
    assert max(on_ranks(2, sharded_step)) < 1e-3
