"""Make the docs' tables and the README's chart from results, so that no figure is typed."""

import argparse
import re

import targets
from fused_moe.bench import results
from fused_moe.checks import require
from fused_moe.core.files import local_path, read_as, replacing, save_figure

PANELS = ("qwen3-30b", "qwen3-30b:fp8-a8", "qwen3-30b:int4")


def updated(pages: list[str], tables: list[str]) -> list[str]:
    """Each table takes the place of the one whose header begins with the same cell."""
    for table in tables:
        corner = table[: table.index("|", 1) + 1]
        old = re.findall(rf"^{re.escape(corner)}.*(?:\n\|.*)*", "\n\n".join(pages), re.MULTILINE)
        require(len(old) == 1, f"the pages must have one table that begins with {corner!r}, not {len(old)}")
        pages = [page.replace(old[0], table) for page in pages]
    return pages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("results", type=local_path, help="of fused-moe bench or gpu_host.py")
    add("--model", type=local_path, metavar="FILE", help="of bench/whole_model.py")
    add("--tables", type=local_path, nargs="+", default=[], metavar="FILE", help="tuned in the same run")
    add("--into", type=local_path, nargs="+", metavar="PAGE", help="replace their tables, and print none")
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
            pages = updated([path.read_text(encoding="utf-8") for path in arguments.into], tables)
            for path, page in zip(arguments.into, pages, strict=True):
                with replacing(path) as draft:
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
