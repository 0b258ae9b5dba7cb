"""Few-label classifiers: heads, label propagation, fine-tuning, calibration, model selection."""
