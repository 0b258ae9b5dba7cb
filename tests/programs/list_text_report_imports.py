"""Print the names of all modules that importing the text report loads."""

import sys

import warplab.reporting.text_report  # noqa: F401

print(*sys.modules)
