"""Temporary changes to process-wide settings, which concurrent calls restore correctly."""

import csv
import gc
import warnings
from collections.abc import Iterator

from warplab.core.shared_context import shared_contextmanager

MAX_CSV_FIELD_SIZE = 2**31 - 1  # a C long on every platform


@shared_contextmanager
def ignore_warnings() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):
        yield


@shared_contextmanager
def reduce_gc_frequency() -> Iterator[None]:
    """Raise the GC threshold, to avoid repeated scans of the growing list of image records."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@shared_contextmanager
def raise_csv_field_limit() -> Iterator[None]:
    previous_limit = csv.field_size_limit(MAX_CSV_FIELD_SIZE)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)
