"""Run the arguments as a command in a container, and exit with its exit code."""

import sys

from warplab.api.docker import run

sys.exit(run(sys.argv[1:]))
