"""Print the URL on stdin to stdout, to a log and in a traceback, as a worker process might."""

import logging

from warplab.core.redaction import redact_output

url = input()
redact_output()
print(url)
logging.error(url)
raise OSError(url)
