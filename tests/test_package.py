"""The package as it is installed, and the choice of backend."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import fused_moe
from fused_moe.core.spec import Shape
from fused_moe.runtime import registry
from tests.support import cases

ROOT = Path(__file__).parents[1]
LAYER = "import torch, fused_moe; r = torch.rand\n"
LAYER += "layer = fused_moe.MoE(r(4, 8), r(4, 6, 8), r(4, 6, 8), r(4, 8, 6), 2)\n"


def python(code, folder, **variables):
    environment = {
        name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"
    } | variables
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_runs_without_triton_and_loads_nothing_heavy(tmp_path):
    code = f"import sys\n{LAYER}print(*{{'triton', 'transformers'}} & set(sys.modules))\n"
    code += "sys.modules['triton'] = None; print(layer(r(3, 8)).numel())"
    assert python(code, tmp_path, PYTHONPATH=str(ROOT / "src")) == ["24"]


@pytest.mark.interpreter
def test_the_wheel_runs_the_kernel_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for name in ("src", "kernels", "configs"):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("*.egg-info")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    wheel = python("from setuptools import build_meta; print(build_meta.build_wheel('.'))", source)[-1]
    with zipfile.ZipFile(source / wheel) as archive:
        archive.extractall(tmp_path / "site")
        modules = {str(path.relative_to(ROOT / "src")) for path in (ROOT / "src").glob("fused_moe/*/*.py")}
        assert modules | {"fused_moe/configs/README.md"} <= set(archive.namelist())
    code = LAYER + "layer(r(3, 8)); from fused_moe.kernels import layer; print(layer.__file__)"
    variables = {"PYTHONPATH": str(tmp_path / "site"), "TRITON_INTERPRET": "1", "FUSED_MOE_BACKEND": "triton"}
    assert python(code, tmp_path, **variables) == [str(tmp_path / "site/fused_moe/kernels/layer.py")]


def test_a_forced_backend_that_cannot_run_raises(monkeypatch):
    layer, x = fused_moe.MoE(*cases.weights(), 2), torch.randn(1, 64)
    layer(x)
    monkeypatch.setattr(registry, "interpreting", lambda: False)
    for name, message in (("triton", "TRITON_INTERPRET=1 is not set"), ("cuda", "FUSED_MOE_BACKEND must be")):
        monkeypatch.setenv("FUSED_MOE_BACKEND", name)
        with pytest.raises(ValueError, match=message):
            layer(x)
    with fused_moe.backend("torch"):
        assert layer(x).shape == x.shape


def test_a_gpu_that_falls_back_says_so_once(monkeypatch, recwarn):
    monkeypatch.setattr(registry, "interpreting", lambda: False)
    monkeypatch.setattr(registry, "card_of", lambda _: registry.Card("Tesla T4", 75, 40, 65536))
    for tokens in (1, 100):
        assert registry.choose(Shape(64, 32, 8, 2), tokens, torch.device("cuda")).backend == "torch"
    assert [str(warning.message) for warning in recwarn] == [
        "fused_moe runs on its slow torch reference: the kernel needs sm_80 or later, and Tesla T4 is sm_75"
    ]
