"""Optuna studies over config keys, given a callable that scores a config."""
