"""The result of a check: rows that print as a table."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from html import escape

_COLUMNS = ("name", "backend", "device", "dtype", "outcome", "got", "expected", "note")


@dataclass(frozen=True)
class Row:
    """One comparison. `outcome` is a word such as "ok", "wrong" or "refused".

    A refusal may pass or not, as the check documents. `got` and `expected` are text.
    """

    name: str
    outcome: str
    passed: bool
    backend: str = ""
    device: str = ""
    dtype: str = ""
    got: str = ""
    expected: str = ""
    note: str = ""


class Report:
    """The rows of a check. It is true if all passed, and prints as a table.

    >>> from fdiff.reference import untagged
    >>> from fdiff.testing import audit
    >>> report = audit(untagged.D)
    >>> bool(report), report.failures[0].name, report.failures[0].got
    (False, 'closure under addition', '2')
    """

    def __init__(self, title: str, rows: Iterable[Row]) -> None:
        self.title, self.rows = title, list(rows)

    @property
    def failures(self) -> list[Row]:
        """The rows that did not pass."""
        return [row for row in self.rows if not row.passed]

    def __bool__(self) -> bool:
        return not self.failures

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table)]
        table.insert(1, ["-" * width for width in widths])
        lines = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
        return "\n".join([self._summary(), *lines])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str], passed: bool = True) -> str:
            style = "" if passed else ' style="color: #c00"'
            return f"<tr{style}>{''.join(f'<{tag}>{escape(c)}</{tag}>' for c in cells)}</tr>"

        head, *body = self._table()
        lines = "".join(line("td", cells, row.passed) for cells, row in zip(body, self.rows))
        caption = f"<caption>{escape(self._summary())}</caption>"
        return f"<table>{caption}{line('th', head)}{lines}</table>"

    def _summary(self) -> str:
        if self.failures:
            return f"{self.title}: {len(self.failures)} of {len(self.rows)} FAILED"
        refused = sum(row.outcome == "refused" for row in self.rows)
        if refused:
            return f"{self.title}: {len(self.rows) - refused} passed, {refused} refused"
        return f"{self.title}: all {len(self.rows)} passed"

    def _table(self) -> list[list[str]]:
        """The header and the cells, without the columns that are empty."""
        used = [name for name in _COLUMNS if any(getattr(row, name) for row in self.rows)]
        return [used, *([getattr(row, name) for name in used] for row in self.rows)]


def describe(error: BaseException) -> str:
    """An exception on one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 200 else text[:197] + '...'}"
