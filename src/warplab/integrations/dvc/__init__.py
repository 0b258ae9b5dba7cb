"""DVC integration: paths, dependencies and versioned outputs. templates/ has the pipelines."""
