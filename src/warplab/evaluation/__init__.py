"""Features, probes, cross-validation and data leakage checks."""
