"""Finds writes to the registers that a running wgmma takes its left operand from.

PTX leaves the result undefined. Triton's pipeliner lets them through, and ptxas does not notice.
"""

import re

PRODUCT = re.compile(r".GMMA\S* R\d+, (?:R(\d+), )?gdesc")
WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (0x\w+)")
WRITE = re.compile(r"(?!ST|RED)(\S+) (?:U?P\w, )?R(\d+)\b")
BRANCH = re.compile(r"BRA.* (0x\w+)")


def written(line):
    if not (match := WRITE.match(line)):
        return set()
    wide = re.search(r"\.(128|64|WIDE|M88\.4|M88\.2)\b", match[1])
    count = 1 if wide is None else 4 if wide[1] in ("128", "M88.4") else 2
    return {int(match[2]) + offset for offset in range(count)}


def clobbers(code):
    """The offending instructions, on any path through `code`. An instruction has 16 bytes."""
    found, seen, paths = {}, set(), [(0, (), frozenset())]
    while paths:
        place, groups, open_group = state = paths.pop()
        if state in seen or place >= len(code):
            continue
        seen.add(state)
        line = re.sub(r"^@\S+ ", "", code[place])
        if product := PRODUCT.match(line):
            if product[1]:
                open_group |= {int(product[1]) + offset for offset in range(4)}
            if "gsb0" in line:  # it ends a group
                groups, open_group = (*groups, open_group)[-8:], frozenset()
        elif wait := WAIT.match(line):
            groups = groups[max(0, len(groups) - int(wait[1], 16)) :]
        elif written(line) & open_group.union(*groups):
            found[place] = line
        certain = line == code[place] and not re.search(r"\bU?P\d", line)
        if branch := BRANCH.match(line):
            paths.append((int(branch[1], 16) // 16, groups, open_group))
        if not (certain and line.startswith(("BRA ", "EXIT"))):
            paths.append((place + 1, groups, open_group))
    return list(found.values())
