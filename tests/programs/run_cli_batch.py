"""Run the CLI for each [environment variables, arguments] pair in the JSON on stdin.

All calls share one process, as importing MLflow takes seconds.
"""

import json
import os
import sys

from warplab.cli import main

for variables, arguments in json.load(sys.stdin):
    os.environ.update(variables)
    sys.argv = ["warplab", *arguments]
    try:
        main()
    except SystemExit as exit_request:
        print(exit_request.code, file=sys.stderr)
    for name in variables:
        del os.environ[name]
