"""Importing ExecuTorch, and keeping what it prints off the terminal."""

import functools
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from paring.errors import ParingError
from paring.targets.programs import silenced

_STANDARD_ERROR = 2  # the file descriptor to which ExecuTorch's C++ code writes its log
_QUOTED_LINES = 2  # an error quotes at most so many of the log's first lines


@functools.cache
def import_executorch() -> None:
    """Import ExecuTorch's compiler and runtime, and undo what that does to the environment and to the root logger."""
    earlier_variables = set(os.environ)
    handlers = logging.root.handlers.copy()
    level = logging.root.level
    try:
        with silenced():
            import executorch.backends.xnnpack.partition.xnnpack_partitioner
            import executorch.runtime  # noqa: F401
    except ImportError as error:
        raise ParingError(
            f"target=executorch needs the executorch extra: pip install '.[executorch]' in Paring's folder ({error})"
        ) from error
    finally:
        for name in os.environ.keys() - earlier_variables:
            del os.environ[name]
        logging.root.handlers = handlers
        logging.root.setLevel(level)


@contextmanager
def runtime_log_as_error() -> Iterator[None]:
    """Hide the runtime's log. If the runtime fails, add the log's start to its error, which has only a number."""
    sys.stderr.flush()
    terminal = os.dup(_STANDARD_ERROR)  # a copy of the descriptor, from which it is restored at the end
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        os.dup2(log.fileno(), _STANDARD_ERROR)
        try:
            yield
        except RuntimeError as error:
            log.seek(0)
            # On its first use, the runtime also logs facts about the processor. Those lines have "cpuinfo" in them.
            causes = [line.strip() for line in log if "cpuinfo" not in line]
            raise RuntimeError(" ".join([*causes[:_QUOTED_LINES], str(error)])) from error
        finally:
            os.dup2(terminal, _STANDARD_ERROR)
            os.close(terminal)
