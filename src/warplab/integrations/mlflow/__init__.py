"""MLflow integration: sync run directories, and register and download models."""
