"""Pack vLLM's and SGLang's MoE files, and the dependencies that it may lack, for an offline Hopper host.

Put the folder on PYTHONPATH; gpu_host.py does. Its files are third-party code and stay out of git.
"""

import argparse
import importlib.metadata
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import zipfile
from fnmatch import fnmatchcase
from pathlib import Path

import triton

DESTINATION = Path(__file__).resolve().parents[2] / "carry" / "peers"
# Pinned requirement -> folder in its wheel -> the files taken from that folder.
WHEELS = {
    "vllm==0.36.0": {
        "vllm-0.36.0.dist-info": "licenses/*",
        "vllm": "_moe_C_stable_libtorch.abi3.so _custom_ops.py envs.py scalar_type.py"
        " triton_utils/allocation.py",
        "vllm/utils": "math_utils.py platform_utils.py torch_utils.py torch_version.py",
        "vllm/model_executor/layers/fused_moe": "__init__.py activation.py config.py fused_moe.py"
        " modular_kernel.py moe_align_block_size.py utils.py experts/marlin_moe.py"
        " router/base_router.py router/fused_topk_router.py configs/*NVIDIA_H[12]00*.json",
        "vllm/model_executor/layers/quantization/utils": "ocp_mx_utils.py quant_utils.py"
        " marlin_utils.py marlin_utils_test.py",
    },
    "sglang==1.0.1": {
        "sglang-1.0.1.dist-info": "licenses/*",
        "sglang": "_logging_once.py srt/environ.py kernels/numerics.py kernels/ops/quantization/fp8_utils.py",
        "sglang/kernels/ops/moe": "fused_moe_triton_kernels.py moe_align_small_numel.py moe_fused_gate.py",
        "sglang/srt/layers/moe/moe_runner": "__init__.py base.py triton_utils/*.py"
        " triton_utils/configs/*NVIDIA_H[12]00*.json",
    },
}
# This package's dependencies that neither torch nor transformers brings. `gpu_host.py` finds them in "site".
DEPENDENCIES = ("msgspec", "gguf")
# The top-level packages start the stand-ins instead of running their own __init__.py.
ROOTS = {
    "vllm": "import peer_standins\n",
    "sgl_kernel": "import peer_standins\n\n__getattr__ = peer_standins.stand_in(__name__)\n",
    "sglang": "import peer_standins\nimport sglang._logging_once as once\n\nonce.install_logging_once()\n",
}
# With its version and header size. Eight bytes of size follow.
FATBIN_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)
# A kernel's mangled name starts with vLLM's ids of its types: here bfloat16 and uint4b8.
MARLIN_ENTRY = ".entry _ZN16marlin_moe_wna166MarlinILl1125899906909960ELl1125899907892224E"


def fetch(requirement: str, cache: Path) -> Path:
    """Return the x86-64 Linux, Python 3.12 wheel, downloading it unless it is in the cache."""
    pattern = requirement.replace("==", "-") + "-*.whl"
    if not any(cache.glob(pattern)):
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        target = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (17, 28, 34)]
        subprocess.run([*pip, *target, "--python-version=3.12", "-d", cache, requirement], check=True)
    return min(cache.glob(pattern))


def assemble_marlin(library: Path, work: Path) -> None:
    """Replace the PTX of Marlin's bf16 x int4 kernels, too new for a CUDA 13.0 driver, by code for sm_90."""
    image, fatbin, source = bytearray(library.read_bytes()), work / "marlin.fatbin", work / "marlin.ptx"
    for magic in re.finditer(re.escape(FATBIN_MAGIC), bytes(image)):
        (size,) = struct.unpack_from("<Q", image, magic.end())
        start, room = magic.start(), 16 + size
        fatbin.write_bytes(image[start : start + room])
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-ptx", fatbin], text=True)
        if MARLIN_ENTRY in listing:
            break
    else:
        sys.exit(f"{library.name} holds no PTX of Marlin")
    ptx = listing.partition("\n.version 9.2")[2].partition("\nFatbin ")[0]
    source.write_text(".version 9.0" + ptx)
    options = ["-gencode=arch=compute_80,code=sm_90", "-Xfatbin=-compress-all", "--compress-mode=size"]
    subprocess.run(["nvcc", "-fatbin", *options, "-o", fatbin, source], check=True)
    if fatbin.stat().st_size > room:
        sys.exit("the assembled Marlin kernels are larger than the PTX that they must replace")
    image[start : start + room] = fatbin.read_bytes().ljust(room, b"\0")
    library.write_bytes(image)


def pack(folder: Path, cache: Path) -> None:
    for requirement, folders in WHEELS.items():
        with zipfile.ZipFile(fetch(requirement, cache)) as wheel:
            for parent, patterns in folders.items():
                for pattern in patterns.split():
                    names = [name for name in wheel.namelist() if fnmatchcase(name, f"{parent}/{pattern}")]
                    if not names:
                        sys.exit(f"{requirement} has no {parent}/{pattern}")
                    wheel.extractall(folder, names)
    for metadata in list(folder.glob("*.dist-info")):  # keep the licences, but do not look installed
        metadata.rename(metadata.with_suffix(".licenses"))
    for name in DEPENDENCIES:  # in the versions that the tests ran with
        with zipfile.ZipFile(fetch(f"{name}=={importlib.metadata.version(name)}", cache)) as wheel:
            wheel.extractall(folder / "site")
    shutil.copy(Path(__file__).with_name("peer_standins.py"), folder)
    versions = dict(requirement.split("==") for requirement in WHEELS)
    for package, source in ROOTS.items():
        version = f'__version__ = "{versions[package]}+packed"\n' if package in versions else ""
        (folder / package).mkdir(exist_ok=True)
        (folder / package / "__init__.py").write_text(source + version)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DESTINATION, help="default: carry/peers")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/moe-peers", help="for the wheels")
    parser.add_argument("--marlin", action="store_true", help="assemble Marlin for sm_90; needs nvcc 13.0")
    arguments = parser.parse_args()
    if arguments.marlin and not shutil.which("nvcc"):
        parser.error("--marlin needs nvcc on the PATH")
    folder: Path = arguments.folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} is not an empty folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as drafts:  # half a pack would import, then fail
        pack(draft := Path(drafts, "peers"), arguments.cache)
        if arguments.marlin:
            assemble_marlin(draft / "vllm" / "_moe_C_stable_libtorch.abi3.so", Path(drafts))
        draft.replace(folder)
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    print(f"{folder}: {len(sizes)} files, {sum(sizes) / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
