"""Results go to standard output, and everything else to standard error."""

import json
from collections.abc import Container, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

# Names and messages come from users and servers, so none of it is taken as markup.
results = Console(markup=False, highlight=False, emoji=False)
notes = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    numeric: Container[int] = (),
    title: str = "",
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    if title:
        results.print(f"\n{title}", style="bold")
    results.print(table)
