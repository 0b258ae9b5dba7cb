"""The public functions' docstrings, and the reference page that is generated from them."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

GENERATOR = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "generate_api.py"))
FUNCTIONS = GENERATOR["list_public_functions"]()


def test_reference_page_is_up_to_date():
    page = GENERATOR["PAGE"].read_text("utf-8")
    assert page == GENERATOR["render_page"](), "run `python docs/generate_api.py`"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_covers_arguments_result_and_errors(name):
    docstring, signature = inspect.getdoc(FUNCTIONS[name]), inspect.signature(FUNCTIONS[name])
    documented_names = re.findall(r"^    ([a-z_]+): ", docstring, re.MULTILINE)
    assert documented_names == list(signature.parameters)
    assert "\nRaises:\n" in docstring
    assert ("\nReturns:\n" in docstring) == (signature.return_annotation is not None)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_boolean_options_are_keyword_only(name):
    parameters = inspect.signature(FUNCTIONS[name]).parameters.values()
    positional_flags = [
        parameter.name
        for parameter in parameters
        if isinstance(parameter.default, bool) and parameter.kind != parameter.KEYWORD_ONLY
    ]
    assert not positional_flags
