"""Titles and axis labels of the training curves."""

# History key -> (title, y-axis label).
CURVES = {
    "loss": ("Total loss", "loss"),
    "loss_c": ("Rotation classification loss (Lc)", "loss"),
    "loss_r": ("Rotation irrelevance loss (Lr)", "loss"),
    "loss_n": ("Instance discrimination loss (Ln)", "loss"),
    "loss_t": ("Transform regression loss (Lt)", "loss"),
    "f2_spread": ("Std of f2 (0 is collapse)", "standard deviation"),
    "rotation_accuracy": ("Rotation accuracy (chance is 25%)", "accuracy, %"),
    "rotation_accuracy_f1": ("Rotation from f1 (should be high)", "accuracy, %"),
    "rotation_accuracy_f2": ("Rotation from f2 (should be 25%)", "accuracy, %"),
}
ERROR_UNITS = {"rotation": "degrees", "shear": "degrees", "translation": "pixels", "hue": "turns"}
SPLIT_NAMES = {"train": "training", "val": "validation"}
FEATURE_HALVES_NOTE = (
    "f1 and f2 are the rotation-related and the rotation-invariant half of the features."
)
RISING_LOSS_NOTE = (
    "The total loss rises at first by design: the memory bank is initialised randomly, so the "
    "weight of Ln grows from 0 over the first {epochs:g} epochs. Follow the individual loss terms."
)


def get_curve_labels(key: str) -> tuple[str, str]:
    """Return the title and the y-axis label for the history `key`."""
    if key.startswith("error_"):
        target = key.removeprefix("error_")
        unit = f", {ERROR_UNITS[target]}" if target in ERROR_UNITS else ""
        return f"Prediction error: {target}", f"mean error{unit}"
    split, _, metric = key.partition("_")
    if key not in CURVES and metric in ("loss", "accuracy"):
        y_label = "accuracy, %" if metric == "accuracy" else "cross-entropy"
        return f"{metric.capitalize()} on {SPLIT_NAMES.get(split, split)} images", y_label
    return CURVES.get(key, (key.replace("_", " "), ""))
