"""Shared infrastructure: config, run directories, results, atomic output. Imports no torch."""

VERSION = "0.3.0.dev0"
