"""Where two long texts differ."""

import itertools
from collections.abc import Iterator

from softprobe_otel._util.text import counted
from softprobe_otel.report.subsequences import common_subsequence


def line_changes(before: str, after: str, context: int) -> Iterator[str]:
    """Yield a line diff. Each line starts with `-`, `+`, a space, or `@` for lines that are left out."""
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    lines: list[str] = []
    left = right = 0
    for row, column in (*common_subsequence(old, new), (len(old), len(new))):
        lines += [*map("-".__add__, old[left:row]), *map("+".__add__, new[right:column])]
        lines += map(" ".__add__, old[row : row + 1])
        left, right = row + 1, column + 1
    near = {at + by for at, line in enumerate(lines) if line[0] != " " for by in range(-context, context + 1)}
    for shown, run in itertools.groupby(range(len(lines)), near.__contains__):
        if shown:
            yield from (lines[at].removesuffix("\n") for at in run)
        else:
            yield f"@ {counted(len(list(run)), 'equal line')}"
