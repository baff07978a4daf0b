"""Notes and progress, which go to standard error."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

_CLEAR_LINE = "\r\x1b[K"
_BAR_WIDTH = 30


class Progress:
    """A task's description, with a bar once its number of steps is known."""

    def __init__(self, description: str) -> None:
        self.text = self._description = description

    def update(self, finished_count: int, step_count: int) -> None:
        bar = "#" * (_BAR_WIDTH * finished_count // step_count)
        self.text = f"{self._description} [{bar:-<{_BAR_WIDTH}}] {finished_count}/{step_count}"


def escape_control_characters(text: str) -> str:
    """Make a message that quotes a file safe to print on a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_note(text: str) -> None:
    prefix = _CLEAR_LINE if sys.stderr.isatty() else ""
    print(f"{prefix}note: {escape_control_characters(text)}", file=sys.stderr)


@contextmanager
def show_progress(description: str) -> Iterator[Progress]:
    """Show `description` and the elapsed seconds, if the block takes over a second.

    The block must need no cleanup, because SIGINT terminates the process immediately: the compiler
    would print and ignore a KeyboardInterrupt.
    """
    finished, is_terminal = threading.Event(), sys.stderr.isatty()
    progress = Progress(description)

    def print_elapsed_time() -> None:
        for seconds in count(1):
            if finished.wait(1):
                break
            line = f"{progress.text}: {seconds} s"
            if is_terminal:
                print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
            elif seconds % 10 == 2:  # A log file gets one line per 10 seconds.
                print(line, file=sys.stderr)
        if is_terminal:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=print_elapsed_time, daemon=True)
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    thread.start()
    try:
        yield progress
    finally:
        signal.signal(signal.SIGINT, handler)
        finished.set()
        thread.join()
