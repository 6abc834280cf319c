"""All that the commands print. Results go to standard output, and progress to standard error."""

import io
import json
import logging
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from onnx2gpu.cli.text import printable

_UNLIMITED_WIDTH = 1 << 16


def _console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    # In a pipe, a row must stay on one line.
    width = None if stream.isatty() else _UNLIMITED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def _text(value: object) -> Text:
    return Text(printable(str(value)))


def print_line(line: str = "") -> None:
    _console().print(_text(line), soft_wrap=True)


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: Collection[str] = ()
) -> None:
    """`numbers` names the columns that are aligned to the right."""
    columns = (
        Column(heading, justify="right" if heading in numbers else "left", overflow="fold")
        for heading in headings
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_text, row))
    console = _console()
    with console.capture() as rendered:
        console.print(table)
    for line in rendered.get().splitlines():
        print(line.rstrip())


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


class _Messages(logging.Handler):
    """Prints warnings, and shows other messages as the state of the work."""

    def __init__(self, console: Console, show_state: Callable[[str], None]) -> None:
        super().__init__()
        self._console, self._show_state = console, show_state

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING and self._console.is_terminal:
            self._show_state(record.getMessage())
        else:
            self._console.print(_text(record.getMessage()), soft_wrap=True)


@contextmanager
def progress(state: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner on a terminal, with the library's messages. Gives a way to set its text."""
    console, logger = _console(stderr=True), logging.getLogger("onnx2gpu")
    with console.status(_text(state)) as status:

        def show_state(state: str) -> None:
            status.update(_text(state))

        handler, level = _Messages(console, show_state), logger.level
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            yield show_state
        finally:
            logger.setLevel(level)
            logger.removeHandler(handler)
