"""Settings of the whole process: environment, allocator, libraries' warnings, signals and exit status."""

import io
import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from paring.errors import ParingError, ParingWarning
from paring.reports.terminal import fail, warn
from paring.system.allocator import keep_freed_memory

_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Interrupted(BaseException):
    """Reports that a signal has stopped the job. `status` is the exit status that shells use for that signal."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


def cores() -> int:
    """Return how many cores this job may use.

    Slurm often lets a job see more cores than it has allotted, so its variables are read too.
    """
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allotted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or ""
    return min(usable, int(allotted)) if allotted.isdigit() else usable


def quiet_telemetry() -> None:
    """Switch off the libraries' telemetry, unless the user has set its variables."""
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)


def prepare_process() -> None:
    """Set up the environment, allocator, streams and import path. Call it before torch, wandb or onnxruntime loads."""
    quiet_telemetry()
    keep_freed_memory()  # so that each step need not get its activations' pages from the system again
    # On Windows a pipe uses the locale's encoding, which lacks most of Unicode. Print such characters as escapes.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors in ("strict", "surrogateescape"):
            stream.reconfigure(errors="backslashreplace")
    if os.getcwd() not in sys.path:  # so that a config's `_target_` can name a module in the working folder
        sys.path.append(os.getcwd())


def _print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    warn(str(message))


@contextmanager
def quiet_libraries(show_warning: Callable[..., None] | None = None) -> Iterator[list[str]]:
    """Show only Paring's own warnings, each once, and yield the list in which they are collected.

    They are shown with `show_warning`, or by default with the current `warnings.showwarning`. PARING_DEBUG=1 shows the
    libraries' warnings and logs too.
    """
    shown_messages: list[str] = []
    show_warning = show_warning or warnings.showwarning
    debug = bool(os.environ.get("PARING_DEBUG"))

    def show(message: Warning | str, category: type[Warning], *location: Any, **more: Any) -> None:
        if (debug or issubclass(category, ParingWarning)) and str(message) not in shown_messages:
            shown_messages.append(str(message))
            show_warning(message, category, *location, **more)

    disabled_before = logging.root.manager.disable  # the level up to which logging is switched off now
    logging.disable(disabled_before if debug else logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", ParingWarning)
            warnings.showwarning = show
            yield shown_messages
    finally:
        logging.disable(disabled_before)


class Signals:
    """Turns SIGTERM and Ctrl-C into `Interrupted`.

    It is normally raised at once. While `deferred` is set, the signal is only noted in `pending`, for the training loop
    to act on. A second Ctrl-C is never deferred.
    """

    deferred = False
    pending = 0
    """The number of the last signal, or 0."""

    def _handle(self, number: int, frame: object) -> None:
        """Note the signal with this `number`, and raise `Interrupted` unless it is deferred."""
        is_second_ctrl_c = self.pending == number == signal.SIGINT
        self.pending = number
        if is_second_ctrl_c or not self.deferred:
            self.deferred = True  # so that a repeated SIGTERM does not break into the clean-up
            raise Interrupted(number)

    def install(self) -> dict[int, Any]:
        """Handle the signals from now on, and return their former handlers. Only the main thread can do so."""
        if threading.current_thread() is not threading.main_thread():
            return {}
        return {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Handle the signals inside the `with` block, and then put the caller's handlers back."""
        self.deferred = False
        self.pending = 0
        before = self.install()
        try:
            yield
        except Exception:
            self.check()  # a library, or a half-done import, may have turned the interruption into its own error
            raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def check(self) -> None:
        """Raise `Interrupted` if a signal has come."""
        if self.pending:
            raise Interrupted(self.pending)


SIGNALS = Signals()


_NO_MEMORY = re.compile("can't allocate memory|out of memory|bad_alloc")


def exit_status(work: Callable[[], None]) -> int:
    """Run `work` and return its exit status. A user's mistake gets a message, and only a bug gets a traceback."""
    prepare_process()
    try:
        with SIGNALS.installed(), quiet_libraries(_print_warning):
            work()
    except Interrupted as stop:
        return stop.status
    except (ParingError, OSError) as error:
        if os.environ.get("PARING_DEBUG"):
            raise
        fail(str(error))
        return 1
    except (MemoryError, RuntimeError) as error:
        is_out_of_memory = isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))
        if os.environ.get("PARING_DEBUG") or not is_out_of_memory:
            raise
        fail("out of memory. Lower data.batch_size, data.image_size or data.memory_mb.")
        return 1
    return 0
