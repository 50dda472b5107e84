"""Record Granite's routes for `placement.py`, on text that comes with Python.

Passages of the language reference and of the standard library's code go to `seen`, and others to `unseen`.
Python's licence goes to `other`, as a kind of text that the solver never meets.
"""

import argparse
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer

from fused_moe.core.files import local_path, replacing
from record_routes import record

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PASSAGES, LENGTH = 32, 256


def cut(text: str, count: int) -> list[str]:
    step = len(text) // count
    return [text[start * step :][: min(step, 16 * LENGTH)] for start in range(count)]


def texts() -> dict[str, list[str]]:
    library = Path(sysconfig.get_path("stdlib"))
    code = "".join(path.read_text(encoding="utf-8") for path in sorted(library.glob("[a-z]*.py")))
    mixed = cut("\n".join(dict.fromkeys(topics.values())), PASSAGES) + cut(code, PASSAGES)
    licence = (library / "LICENSE.txt").read_text(encoding="utf-8")
    return {"seen": mixed[::2], "unseen": mixed[3::4], "other": cut(licence, 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=local_path, help="a new folder")
    folder = parser.parse_args().folder
    folder.mkdir()
    tokenizer, model = AutoTokenizer.from_pretrained(GRANITE), AutoModel.from_pretrained(GRANITE)
    for name, passages in texts().items():
        encoded = (
            tokenizer(each, truncation=True, max_length=LENGTH, return_tensors="pt") for each in passages
        )
        routes = {f"{index:03}": record(model, each.input_ids) for index, each in enumerate(encoded)}
        with replacing(folder / f"{name}.safetensors") as draft:
            save_file(routes, draft)
        print(f"{name}: {sum(ids.shape[1] for ids in routes.values())} tokens", flush=True)


if __name__ == "__main__":
    main()
