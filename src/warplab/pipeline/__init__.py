"""The steps from a source of images to a classifier, shared by `train_classifier` and DVC."""
