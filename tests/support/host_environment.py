"""Build the environment in which the tests of vLLM or SGLang run.

Run it with the Python that runs the other tests. The new environment sees that one's packages, so torch
and Triton are not installed twice. The host comes without its GPU libraries, which a CPU never imports.
"""

import argparse
import importlib.metadata
import subprocess
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Each host's release, and what it imports on a CPU beyond this project's test extra.
_BOTH = (
    "aiohttp apache-tvm-ffi==0.1.11 blake3 einops fastapi jsonschema meteorjson openai partial-json-parser"
    " prometheus-client protobuf pybase64 pyzmq sentencepiece setproctitle tiktoken torchvision uvloop"
)
HOSTS = {
    "vllm": (
        "vllm==0.36.0",
        f"{_BOTH} cachetools cbor2 cloudpickle ijson llguidance mistral-common oss-harmony py-cpuinfo"
        " python-json-logger xgrammar==0.2.9",
    ),
    "sglang": ("sglang==1.0.1", f"{_BOTH} dill distro ipython uvicorn xxhash zstandard"),
}


def build(host: str, folder: Path) -> None:
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "tests.pth").write_text(sysconfig.get_path("purelib") + "\n")
    # Most of a host's files are never imported, so compiling them all would waste minutes.
    pip = [folder / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile"]
    release, imports = HOSTS[host]
    torch = "torch==" + importlib.metadata.version("torch")  # or torchvision might bring another
    subprocess.run([*pip, "--no-warn-conflicts", torch, *imports.split()], check=True)
    subprocess.run([*pip, "--no-deps", release, "--editable", ROOT], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("host", choices=HOSTS)
    parser.add_argument("folder", type=Path, help="where the environment goes")
    arguments = parser.parse_args()
    build(arguments.host, arguments.folder.resolve())
    print(f"{arguments.folder}/bin/python -m pytest -m slow tests/integrations/test_{arguments.host}*.py")


if __name__ == "__main__":
    main()
