"""Results and comparisons on the screen."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tfcluster.bench.comparison import Change, Comparison
from tfcluster.bench.result import Case, Result, Row
from tfcluster.bench.units import describe, parameter, readable

if TYPE_CHECKING:
    from tfcluster.bench.testbed import OnProgress

_WIDE = 1000

_TableRow = tuple[Case, list[Text]]


def show(what: Result | Comparison) -> None:
    """Prints a result or a comparison as tables."""
    # Never narrower than a table, since rich would cut figures short to make it fit.
    console = Console(width=_WIDE, highlight=False, markup=False, emoji=False)
    parts = _result_parts(what) if isinstance(what, Result) else _comparison_parts(what)
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    text = "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())
    if not console.encoding.startswith("utf"):
        text = text.replace("µ", "u").replace("±", "~").encode("ascii", "replace").decode()
    print(text, end="", flush=True)


@contextlib.contextmanager
def progress_bar() -> Iterator["OnProgress | None"]:
    """On stderr, and only if that is a terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    columns = (
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    # Seldom redrawn, since it shares the cores with what is being timed.
    with progress.Progress(*columns, console=console, transient=True, refresh_per_second=1) as bar:
        line = bar.add_task("", total=None)
        yield lambda done, total, text: bar.update(
            line, completed=done, total=total, description=text
        )


def _result_parts(result: Result) -> Iterator[Table | str]:
    hardware = result.hardware
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
    yield f"{result.benchmark} on {hardware.get('cores')} cores of {hardware.get('cpu')}"
    yield versions
    for keys in dict.fromkeys(tuple(row.case) for row in result.rows):
        rows = [row for row in result.rows if tuple(row.case) == keys]
        metrics = list(dict.fromkeys(row.metric for row in rows))
        cells: dict[tuple[tuple[int | str, ...], str], dict[str, Text]] = {}
        for row in rows:
            cells.setdefault((tuple(row.case.values()), row.contender), {})[row.metric] = _cell(row)
        lines = [
            (
                dict(zip(keys, values, strict=True)),
                [Text(contender), *(found.get(metric, Text()) for metric in metrics)],
            )
            for (values, contender), found in cells.items()
        ]
        headers = [Column(metric.replace("_", " "), justify="right") for metric in metrics]
        yield _table(keys, [Column("contender"), *headers], lines)
    yield "Each figure is a median, with half the range between the quartiles as its spread."


def _comparison_parts(comparison: Comparison) -> Iterator[Table | str]:
    lines = [(change.new.case, _change_cells(change)) for change in comparison.changes]
    keys = list(dict.fromkeys(key for case, _ in lines for key in case))
    figures = [Column(header, justify="right") for header in ("old", "new", "new/old")]
    yield _table(keys, [Column("contender"), Column("metric"), *figures, Column()], lines)
    for side, rows in (("old", comparison.only_old), ("new", comparison.only_new)):
        if rows:
            yield f"Only in the {side} result: {len(rows)}, such as {describe(rows[0].labels)}."
    for name, (old, new) in comparison.differences.items():
        yield f"The results differ in {name}: {old} then, {new} now."


def _table(keys: Sequence[str], columns: Iterable[Column], lines: list[_TableRow]) -> Table:
    """The lines of one case stand together, and only the first of them names it."""
    table = Table(*map(Column, keys), *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    table.collapse_padding = True
    for items in dict.fromkeys(tuple(case.items()) for case, _ in lines):
        named = dict(items)
        labels = [Text(parameter(key, named.get(key, ""))) for key in keys]
        for case, cells in lines:
            if case == named:
                table.add_row(*labels, *cells)
                labels = [Text()] * len(keys)
    return table


def _cell(row: Row) -> Text:
    if len(row.samples) == 1 or not row.median:
        spread = ""
    elif row.unit == "%":  # a share of a share would be misread
        spread = f"±{row.spread:.2g}"
    else:
        spread = f"±{row.spread / row.median:.0%}"
    return Text.assemble(readable(row.median, row.unit), (f" {spread:>4}", "dim"))


def _change_cells(change: Change) -> list[Text]:
    verdict = Text()
    if change.loss:
        verdict = Text("worse", "red") if change.loss > 0 else Text("better", "green")
    names = Text(change.new.contender), Text(change.new.metric.replace("_", " "))
    return [*names, _cell(change.old), _cell(change.new), Text(f"{change.ratio:.2f}"), verdict]
