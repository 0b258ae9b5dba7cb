"""Generate docs/api.md from the docstrings of the public API: `python docs/generate_api.py`."""

import inspect
import re
import textwrap
from pathlib import Path

import warplab
from warplab.models.encoder import Encoder
from warplab.pipeline.result import TrainingResult

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# Python API

<!-- Generated from the docstrings by docs/generate_api.py. -->

Every command is a function of the same name, except that `warplab train` is `train_classifier`.
`config` holds the [settings](settings.md). A user error raises `warplab.WarplabError`."""
CLASS_MEMBERS = {
    TrainingResult: ["accuracy", "classes", "report", "predict", "classify"],
    Encoder: ["embed", "predict", "classify"],
}


def format_signature(name, function):
    """Return the signature of `function` without annotations; its docstring gives the types."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"```python\n{name}{inspect.Signature(parameters).format(max_width=96 - len(name))}\n```"


def format_docstring(definition):
    """Convert a docstring with Google-style sections to Markdown."""
    summary, *sections = re.split(r"\n\n(\w+):\n", inspect.getdoc(definition))
    blocks = [summary]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Returns":
            blocks.append(wrap_text(f"**Returns:** {body}"))
            continue
        entries = (entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body)))
        items = [wrap_text(f"- `{name}`: {text}", indent="  ") for name, text in entries]
        blocks += [f"**{title}:**", "\n".join(items)]
    return "\n\n".join(blocks)


def wrap_text(text, indent=""):
    return textwrap.fill(
        " ".join(text.split()), 100, subsequent_indent=indent, break_on_hyphens=False
    )


def format_entry(name, definition, level=2):
    signature = [format_signature(name, definition)] if inspect.isfunction(definition) else []
    return "\n\n".join([f"{'#' * level} {name}", *signature, format_docstring(definition)])


def list_public_functions():
    """Return each public function by its qualified name, with `train_classifier` first."""
    names = sorted(dir(warplab), key=lambda name: name != "train_classifier")
    functions = {name: getattr(warplab, name) for name in names}
    functions |= {"docker.build": warplab.docker.build, "docker.run": warplab.docker.run}
    return {name: function for name, function in functions.items() if inspect.isfunction(function)}


def render_page():
    functions = list_public_functions()
    index = ", ".join(f"[{name}](#warplab{name.replace('.', '')})" for name in functions)
    blocks = [INTRODUCTION, wrap_text(index)]
    blocks += [format_entry(f"warplab.{name}", function) for name, function in functions.items()]
    for cls, members in CLASS_MEMBERS.items():
        blocks.append(format_entry(cls.__name__, cls))
        blocks += [
            format_entry(f"{cls.__name__}.{name}", getattr(cls, name), 3) for name in members
        ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
