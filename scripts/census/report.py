"""Counts the results, and groups the failures by cause."""

import re
from collections import Counter, defaultdict

from census.trial import AGREES, FIXED, LINKS, NO_LINK, NO_START, STARTS, VERDICTS, Result

MOST_NAMED = 6


def general(cause: str) -> str:
    """Without what differs from file to file: paths, addresses and the details after a semicolon."""
    cause = re.sub(r"[\w.+-]*/\S+: ", "", cause.partition("; ")[0])
    return re.sub(r"0x[0-9a-f]+", "N", cause)


def report(packages: int, results: dict[str, Result]) -> str:
    counts = Counter(result.verdict for result in results.values())
    counted = len(results) - counts[FIXED] - counts[LINKS]
    started = counted - counts[NO_LINK] - counts[NO_START]
    comparisons = sum(result.comparisons for result in results.values())
    lines = [f"{packages} packages, {len(results)} files, {comparisons} runs compared with native"]
    lines += [f"{counts[verdict]:6}  {verdict}" for verdict in VERDICTS]
    lines.append(f"{started} of {counted} link and start ({started / max(counted, 1):.1%})")

    groups = defaultdict(list)
    for path, result in results.items():
        if result.verdict not in (AGREES, STARTS):
            groups[result.verdict, general(result.cause)].append(path)
    for (verdict, cause), paths in sorted(groups.items(), key=lambda it: (-len(it[1]), it[0])):
        lines += ["", f"{len(paths)} x {verdict}" + f": {cause}" * bool(cause)]
        lines += [f"    {path}" for path in paths[:MOST_NAMED]]
        lines += ["    ..."] * (len(paths) > MOST_NAMED)
    return "\n".join(lines)
