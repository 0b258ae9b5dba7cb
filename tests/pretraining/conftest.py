"""Fixtures for the tests of the pretraining methods."""

import pytest


@pytest.fixture
def make_method_config(make_config, foundation):
    """Return a factory of configs for a method, with the tiny foundation model at 32 px."""

    def build_config(method, overrides=None):
        settings = {"method": method, "foundation": foundation, "size": 32}
        return make_config({"pretrain": settings} | (overrides or {}))

    return build_config
