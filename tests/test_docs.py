"""The docs: their examples run, their links and paths resolve, and the public names have docstrings.

A page's examples run in order, in one namespace that starts as `given` makes it. An example that needs
another name, model or file adds it here. `<!-- not run: why -->` on the line above leaves one out.
"""

import inspect
import pkgutil
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fused_moe
from tests.support import gguf_files, lora_models
from tests.support.tiny_models import EXPERTS, HIDDEN, TOP_K, WIDTH, tiny_model

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "configs/README.md", *sorted(ROOT.glob("bench/**/README.md"))]
FOR_CONTRIBUTORS = ("contributing.md", "kernel.md", "simulator.md")  # their code is no whole program
MOST_NOT_RUN = 1 / 5  # of the examples

# A folder of a hub id's name wins over the hub, so the examples need no other change than these.
GRANITE, QWEN = "ibm-granite/granite-3.1-1b-a400m-instruct", "Qwen/Qwen3-30B-A3B"
MODELS = {GRANITE: "granitemoe", QWEN: "qwen3_moe"}
STAND_INS = {r'"cuda"': '"cpu"', r"\b1024\b": str(HIDDEN), r"layer=\d+": "layer=1"}

EXAMPLE = re.compile(r"^(<!-- not run: .+ -->\n)?```python\n((?s:.*?))^```", re.MULTILINE)
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
PATH = re.compile(r"(?<![\w/.-])(?:\.ci|bench|configs|docs|examples|kernels|src|tests)/[\w./*-]*(?<!\.)")

# What the docs name beside the two packages' exports.
OTHER_PUBLIC_NAMES = (
    "bench.chart.save", "bench.results.load", "checkpoints.read_shape", "config.Config",
    "formats.packed.Packed", "formats.packed.unpack", "parallel.solver.place", "parallel.traffic.predict",
    "timeline.record", "timeline.Timeline",
)  # fmt: skip


def text_of(page):
    return page.read_text(encoding="utf-8")


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


WITH_EXAMPLES = [
    page for page in MANUAL if page.name not in FOR_CONTRIBUTORS and "```python" in text_of(page)
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Tiny versions of the files that the examples read."""
    folder = tmp_path_factory.mktemp("docs")
    torch.manual_seed(0)
    for name, model_type in MODELS.items():
        tiny_model(model_type).save_pretrained(folder / name)
    adapted = lora_models.wrap(tiny_model("qwen3_moe"), target_parameters=lora_models.STACKS)
    for name in ("sql", "chat"):
        adapted.save_pretrained(folder / "adapters" / name, save_embedding_layers=False)
    tensors = gguf_files.tensors_of(("Q4_0", "Q4_0", "Q8_0"), hidden=HIDDEN, width=32)
    metadata = {"expert_count": 4, "expert_used_count": TOP_K}
    gguf_files.write(folder / f"{Path(GRANITE).name}-Q4_K_M.gguf", "granitemoe", metadata, tensors)
    return folder


@pytest.fixture
def given(files, tmp_path, monkeypatch):
    """The names that examples use without making them, in a folder of the files and a group of one rank."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    x, mask, text = torch.randn(4, HIDDEN), torch.ones(4, dtype=torch.bool), torch.randint(3, 64, (4, 8))
    router, down = torch.randn(EXPERTS, HIDDEN), torch.randn(EXPERTS, HIDDEN, WIDTH)
    gate, up = torch.randn(2, EXPERTS, WIDTH, HIDDEN)
    layer = fused_moe.load(GRANITE, layer=1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dict(
        torch=torch, fused_moe=fused_moe, path=GRANITE, model=tiny_model("granitemoe"), layer=layer,
        moe=fused_moe.load(GRANITE, layer=1), router=router, gate=gate, up=up, down=down, top_k=TOP_K,
        x=x, logits=x @ router.T, mask=mask, count=torch.tensor(3), target=torch.randn_like(x),
        task_loss=lambda y: y.square().mean(), optimizer=torch.optim.SGD(layer.parameters()),
        four_micro_batches=[(x, mask)] * 4, batches=[{"input_ids": text}],
        dataset=[{"input_ids": row, "labels": row} for row in text],
    )  # fmt: skip
    dist.destroy_process_group()


@pytest.mark.interpreter  # with a GPU, Trainer and FSDP would move the stand-ins there
@each_of(WITH_EXAMPLES)
def test_the_examples_run(page, given):
    text = text_of(page)
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python"), "an example must start at the margin"
    for example in examples:
        not_run, code = example.groups()
        for real, stand_in in STAND_INS.items():
            code = re.sub(real, stand_in, code)
        # Blank lines give a traceback the page's own line numbers.
        program = compile("\n" * text.count("\n", 0, example.start(2)) + code, page, "exec")
        if not not_run:
            exec(program, given)


def test_few_examples_are_left_out():
    marks = [mark for page in WITH_EXAMPLES for mark, _ in EXAMPLE.findall(text_of(page))]
    assert len([mark for mark in marks if mark]) < MOST_NOT_RUN * len(marks)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))


@each_of([*PAGES, ROOT / "CHANGELOG.md"])
def test_the_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", text_of(page)))
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose)
    assert [link for link in links if not resolves(page, link)] == []


@each_of(PAGES)
def test_the_paths_exist(page):
    assert [path for path in PATH.findall(text_of(page)) if not any(ROOT.glob(path.rstrip("/")))] == []


def public_things():
    exported = [*fused_moe.__all__, *(f"parallel.{name}" for name in fused_moe.parallel.__all__)]
    for name in [*exported, *OTHER_PUBLIC_NAMES]:
        yield name, (thing := pkgutil.resolve_name(f"fused_moe.{name}"))
        for member_name, member in inspect.getmembers(thing) if inspect.isclass(thing) else ():
            function = member.fget if isinstance(member, property) else member
            ours = inspect.isroutine(function) and (getattr(function, "__module__", "") or "").startswith(
                "fused_moe"
            )
            if ours and not member_name.startswith("_"):
                yield f"{name}.{member_name}", member


def has_docstring(thing):
    if inspect.isclass(thing):  # a dataclass or a named tuple without one is given its signature
        return thing.__doc__ and not thing.__doc__.startswith(f"{thing.__name__}(")
    return inspect.getdoc(thing)


def test_every_public_name_has_a_docstring():
    missing = [name for name, thing in public_things() if not has_docstring(thing)]
    assert not missing, ", ".join(missing)
