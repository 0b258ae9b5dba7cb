"""Write a CSV with each image's predicted class and the probability of every class."""

import codecs
import csv
from pathlib import Path

from warplab.core.errors import WarplabError
from warplab.core.output_file import OutputFile
from warplab.data.writers import Batches
from warplab.data.writers.csv_tables import escape_formula

COLUMNS = ["path", "class", "probability"]


def get_predictions_output(out: Path, force: bool) -> OutputFile:
    if out.suffix.lower() != ".csv":
        raise WarplabError(f"Predictions are written as CSV; give {out} the extension .csv.")
    return OutputFile(out, "predict", force)


def write_predictions(batches: Batches, classes: list[str], output: OutputFile) -> None:
    with output.open() as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file), quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([*COLUMNS, *(f"p({name})" for name in classes)])
        for paths, probabilities in batches:
            rows = probabilities.astype(float).round(6).tolist()
            for path, class_index, row in zip(paths, probabilities.argmax(1), rows, strict=True):
                writer.writerow(
                    [
                        escape_formula(path),
                        escape_formula(classes[class_index]),
                        row[class_index],
                        *row,
                    ]
                )
