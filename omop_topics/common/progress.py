"""Progress bars and messages. The command line attaches a display; other callers get messages through `logging`."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

type Message = tuple[int, str]
"""A logging level and a text."""


class _Display:
    # A dataclass would evaluate the `Progress` annotation, and import rich for `--help`.
    def __init__(self, progress: Progress, sanitize_message: Callable[[str], str]) -> None:
        self.progress, self.sanitize_message = progress, sanitize_message


_display: ContextVar[_Display | None] = ContextVar("display", default=None)
_collected: ContextVar[list[Message] | None] = ContextVar("collected", default=None)
_is_suppressed = ContextVar("is_suppressed", default=False)
_logger = logging.getLogger("omop_topics")


@contextmanager
def show_progress(sanitize_message: Callable[[str], str]) -> Iterator[None]:
    """Display progress bars and messages on the terminal during the block, filtered by `sanitize_message`."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        token = _display.set(_Display(progress, sanitize_message))
        try:
            yield
        finally:
            _display.reset(token)


@contextmanager
def track_progress(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Display a progress bar during the block. Yield a function that advances it towards `total`."""
    display = _display.get()
    if display is None or _collected.get() is not None:
        yield lambda amount: None
        return
    task_id = display.progress.add_task(display.sanitize_message(description), total=total)
    try:
        yield lambda amount: display.progress.advance(task_id, amount)
    finally:
        display.progress.remove_task(task_id)


def _emit_message(level: int, message: str) -> None:
    if _is_suppressed.get():
        return
    if (collected := _collected.get()) is not None:
        collected.append((level, message))
    elif (display := _display.get()) is not None:
        display.progress.console.print(display.sanitize_message(message))
    else:
        _logger.log(level, message)


def emit_messages(messages: Iterable[Message]) -> None:
    for level, text in messages:
        _emit_message(level, text)


def log_message(message: str) -> None:
    """Report progress: on the attached display, or else at INFO level. `message` must not describe a patient."""
    _emit_message(logging.INFO, message)


def log_warning(message: str) -> None:
    """Report something that affects the result, like `log_message` but at WARNING level, which Python prints."""
    _emit_message(logging.WARNING, message)


@contextmanager
def collect_messages() -> Iterator[list[Message]]:
    """Yield a list that receives the messages logged inside the block. Neither they nor progress bars are shown."""
    messages: list[Message] = []
    with _collected.set(messages):
        yield messages


@contextmanager
def suppress_messages() -> Iterator[None]:
    """Discard the messages and warnings that are logged inside the block."""
    with _is_suppressed.set(True):
        yield
