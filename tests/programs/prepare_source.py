"""Prepare the source sys.argv[1] in the directory `out`."""

import sys

from warplab.api.data import prepare

prepare(sys.argv[1], "out")
