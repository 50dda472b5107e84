"""A real model: quantised, saved, reloaded and fine-tuned, and read from a file that llama.cpp made."""

import json
import re
import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch

import fused_moe
from tests.support.gguf_models import write_model
from tests.support.granite import GRANITE
from tests.support.tiny_models import transformers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

# Prints the peak memory of a load, the model's bytes, a digest of its tensors, and its answer.
RUN = """
import hashlib, json, re, sys, torch, transformers, fused_moe
import fused_moe.integrations.transformers.quantizer
transformers.GraniteMoeForCausalLM  # so that the code is in memory
def memory(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
name, source, *out = sys.argv[1:]
before = memory("VmRSS")
model = fused_moe.from_pretrained(source, quantize="int4" if out else None)
digest = hashlib.sha256()
for tensor in model.state_dict().values():
    digest.update(tensor.view(torch.uint8).numpy())
peak = memory("VmHWM") - before
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
ids = tokenizer("The capital of France is", return_tensors="pt").input_ids
text = tokenizer.decode(model.generate(ids, max_new_tokens=6)[0])
for folder in out:
    model.save_pretrained(folder)
print(json.dumps([peak, model.get_memory_footprint(), digest.hexdigest(), text]))
"""
FLOAT_LAYER = 3 * 32 * 512 * 1024 * 2


def in_a_new_process(*arguments):
    done = subprocess.run(
        [sys.executable, "-c", RUN, GRANITE, *arguments], stdout=subprocess.PIPE, check=True
    )
    print(done.stdout.decode())
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    yield folder, in_a_new_process(GRANITE, folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(GRANITE)


def test_it_reloads_to_the_same_bits_and_text_in_little_memory(saved):
    folder, first = saved
    second = in_a_new_process(folder)
    assert first[1:] == second[1:] and "Paris" in second[-1]
    assert max(first[0], second[0]) < 1.2 * first[1] + FLOAT_LAYER


def test_a_few_steps_of_qlora(saved, tokenizer):
    peft = pytest.importorskip("peft")
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=experts)
    model = peft.get_peft_model(fused_moe.from_pretrained(saved[0], dtype=torch.float32), config)
    ids = tokenizer("The harbour of Quillon freezes every ninth spring.", return_tensors="pt").input_ids
    optimizer, losses = (
        torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-3),
        [],
    )
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    print(losses)
    assert losses[2] < losses[1] < losses[0]


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp's programs")
def test_q4_k_m_has_the_perplexity_that_llama_cpp_finds(tokenizer, tmp_path):
    def describe(writer):
        merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("refact")
        writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_eos_token_id(tokenizer.eos_token_id)
        writer.add_bos_token_id(tokenizer.bos_token_id)
        writer.add_add_bos_token(False)

    floats, path, text = tmp_path / "bf16.gguf", tmp_path / "Q4_K_M.gguf", tmp_path / "text"
    write_model(
        floats, transformers.AutoModelForCausalLM.from_pretrained(GRANITE), "granitemoe", "BF16", describe
    )
    subprocess.run(["llama-quantize", floats, path, "Q4_K_M", "1"], check=True, capture_output=True)
    floats.unlink()
    chunks, size = 4, 256
    text.write_text(" ".join(topics["objects"].split() + topics["naming"].split()), "utf-8")
    command = [
        "llama-perplexity",
        "-m",
        path,
        "-f",
        text,
        "-t",
        "1",
        "-c",
        str(size),
        "--chunks",
        str(chunks),
    ]
    output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True).stdout
    theirs = float(re.search(rb"Final estimate: PPL = ([\d.]+)", output)[1])

    model = fused_moe.from_pretrained(path, dtype=torch.float32)
    ids = (
        tokenizer(text.read_text("utf-8"), return_tensors="pt")
        .input_ids[0, : chunks * size]
        .view(chunks, size)
    )
    with torch.no_grad():  # llama.cpp scores the second half of each chunk
        logits = model(ids, logits_to_keep=size // 2).logits[:, :-1]
    ours = (
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, size // 2 + 1 :].flatten())
        .exp()
        .item()
    )
    prompt = tokenizer("The capital of France is", return_tensors="pt").input_ids
    answer = tokenizer.decode(model.generate(prompt, max_new_tokens=6)[0])
    print(ours, theirs, answer)
    assert ours == pytest.approx(theirs, rel=0.02) and "Paris" in answer
