"""Make the tables of docs/results.md from a file of results, so that no figure is typed."""

import argparse
import json
import re
from pathlib import Path

from fused_moe.bench import results, targets
from fused_moe.checks import require
from fused_moe.core.files import replacing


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
    add("results", type=Path, help="of fused-moe bench or bench/gpu_host.py")
    add("--model", type=Path, metavar="FILE", help="of bench/whole_model.py")
    add("--tables", type=Path, nargs="+", default=[], metavar="FILE", help="tuned in the same run")
    add("--into", type=Path, metavar="PAGE", help="replace this page's tables, instead of printing them")
    add("--chart", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    try:
        runs = results.load(arguments.results)
        tables = [targets.layers(runs), targets.against_targets(runs, arguments.tables)]
        if arguments.model:
            model = json.loads(arguments.model.read_bytes())
            require("tokens/s" in model, f"{arguments.model} is not from bench/whole_model.py")
            tables.append(targets.whole_model(model["tokens/s"]))
        if arguments.into:
            page = updated(arguments.into.read_text(encoding="utf-8"), tables)
            with replacing(arguments.into) as draft:
                draft.write_text(page, encoding="utf-8")
        else:
            print(*tables, sep="\n\n")
        if arguments.chart:
            from fused_moe.bench import chart

            chart.save(arguments.chart, runs)
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
