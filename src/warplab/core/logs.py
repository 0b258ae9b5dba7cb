"""The default handler of the `warplab` logger."""

import logging
import sys

from warplab.core.redaction import redact_record


class _StderrHandler(logging.Handler):
    """Writes each message to the current `sys.stderr`, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # deferred, to keep `import warplab` fast

        tqdm.write(self.format(record), file=sys.stderr)


def configure_package_logger() -> None:
    """Send warplab's messages to stderr, unless the application has configured their logger."""
    logger = logging.getLogger("warplab")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(_StderrHandler())
        logger.propagate = False  # a root handler would print each message a second time
    for handler in logger.handlers:
        handler.addFilter(redact_record)
