"""All that fusedops says within a program, each thing once.

The drop-in's start-up hook imports this module in every process, so `logging` waits for the first message.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from logging import Logger, LogRecord
    from typing import Callable

_logger: Logger | None = None


def once_each(show: Callable[[LogRecord], None]) -> Logger:
    """A logger that drops repeats. It is outside the program's tree of loggers, whose settings must not silence it."""
    import logging

    said: set[str] = set()

    class FirstTime(logging.Handler):
        def emit(self, record: LogRecord) -> None:
            subject = vars(record).get("subject") or record.getMessage()
            if subject not in said:
                said.add(subject)
                show(record)

    logger = logging.RootLogger(logging.INFO)
    logger.manager = logging.Manager(logger)
    logger.addHandler(FirstTime())
    return logger


def _show(record: LogRecord) -> None:
    import warnings

    if record.levelname == "WARNING":
        try:
            warnings.warn(record.getMessage(), RuntimeWarning, stacklevel=1)
            return
        except RuntimeWarning:  # `-W error` must not turn our failure into the program's.
            pass
    print(record.getMessage(), file=sys.stderr)


def _ours() -> Logger:
    global _logger
    _logger = _logger or once_each(_show)
    return _logger


def warn(message: str, subject: str | None = None) -> None:
    """Gives a RuntimeWarning. Of several messages with one `subject`, only the first is shown."""
    _ours().warning(message, extra={"subject": subject})


def say(message: str) -> None:
    _ours().info(f"fusedops: {message}")
