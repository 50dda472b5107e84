"""Make the tables of docs/results.md and the README's chart from results, so that no figure is typed."""

import argparse
import re

import targets
from fused_moe.bench import results
from fused_moe.checks import require
from fused_moe.core.files import local_path, read_as, replacing, save_figure

PANELS = ("qwen3-30b", "qwen3-30b:fp8-a8", "qwen3-30b:int4")


def updated(page: str, tables: list[str]) -> str:
    """Each table takes the place of the one whose header begins with the same cell."""
    for table in tables:
        corner = table[: table.index("|", 1) + 1]
        old = re.findall(rf"^{re.escape(corner)}.*(?:\n\|.*)*", page, re.MULTILINE)
        require(len(old) == 1, f"the page must have one table that begins with {corner!r}; it has {len(old)}")
        page = page.replace(old[0], table)
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("results", type=local_path, help="of fused-moe bench or gpu_host.py")
    add("--model", type=local_path, metavar="FILE", help="of bench/whole_model.py")
    add("--tables", type=local_path, nargs="+", default=[], metavar="FILE", help="tuned in the same run")
    add(
        "--into", type=local_path, metavar="PAGE", help="replace this page's tables, instead of printing them"
    )
    add("--chart", type=local_path, metavar="FILE", help="draw the README's chart")
    add("--panels", nargs="+", default=PANELS, metavar="MODEL", help=f"default: {' '.join(PANELS)}")
    arguments = parser.parse_args()
    try:
        runs = results.load(arguments.results)
        tables = [targets.layers(runs), targets.against_targets(runs, arguments.tables)]
        if arguments.model:
            model = read_as(arguments.model, dict)
            require("tokens/s" in model, f"{arguments.model} is not from bench/whole_model.py")
            tables.append(targets.whole_model(model["tokens/s"]))
        if arguments.into:
            page = updated(arguments.into.read_text(encoding="utf-8"), tables)
            with replacing(arguments.into) as draft:
                draft.write_text(page, encoding="utf-8")
        else:
            print(*tables, sep="\n\n")
        if arguments.chart:
            import headline

            save_figure(headline.draw(runs, arguments.panels), arguments.chart)
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
