"""Integrations: the only code that calls MLflow, Optuna, DVC or Docker."""
