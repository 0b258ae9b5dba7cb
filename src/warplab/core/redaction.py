"""Redact credentials in URLs from messages and stored text.

Most secrets are recognized by their position in a URL. A library may quote fragments of a URL, so
the secrets that this process received are also matched literally.
"""

import json
import logging
import os
import re
import sys
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, TextIO
from urllib.parse import quote, unquote

from warplab.core.shared_context import shared_contextmanager

MASK = "***"
URL_VARIABLE = re.compile(r"(?i).*_(URI|URL|ENDPOINT|PROXY|STORAGE)")
SECRET_VARIABLE = re.compile(r".*(PASSWORD|_TOKEN)")
# Query parameters that identify a store or an MLflow page. All others are treated as secrets.
PUBLIC_PARAMETERS = (
    "host",
    "port",
    "dbname",
    "sslmode",
    "timeout",
    "connect_timeout",
    "workflowType",
)
# warplab's loggers, and those of the libraries that receive URLs from it.
LOGGERS = (
    *("alembic", "httpx", "huggingface_hub", "mlflow", "optuna", "sqlalchemy", "urllib3"),
    "warplab",
)

# pathlib collapses :// to :/. Three slashes start a file path, and C:/ is a Windows drive.
_SCHEME = r"(?<![\w+])(?!models:|runs:|file:)[a-z][\w+]+:(?://?|\\)(?![/\\])"
# An @ that follows a host belongs to the path or the query.
_HOST = r"(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[\da-f:]+\])(?::\d+)?[/?#]"
# The whole USER:PASSWORD is redacted, because the username can be a token.
LOGIN = re.compile(
    rf"""(?P<scheme>{_SCHEME})(?!{_HOST})
        (?:[^\s:/@\[]*:(?!\d+\b)[^\s@]*(?:\ [^\s@]*){{1,8}})?  # a password's words
        \S*@(?=[\w\[])
    | (?<![^\s'"(=])(?!models:)[\w.%+@-]{{2,}}:(?![/\\])\S+@(?=[\w\[])(?!sha256:)  # no scheme
    """,
    re.IGNORECASE | re.VERBOSE,
)
_VALUE = r"""\S*[^\s'"`),.;:]"""  # without the punctuation that follows a URL in a sentence
_BARE_URL = r"(?:(?<=/)|:\d+[^\s?#]*|\burl: /[^\s?#]*)"  # and not a file called img?id=3.png
QUERY = re.compile(
    rf"(?i)({_SCHEME}[^\s?]*\?|{_BARE_URL}[?#](?=[\w.%-]+=)|\b(?=password=\S))({_VALUE})"
)
JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')


def redact_secrets(text: str, *urls: str) -> str:
    """Return `text` with URL credentials, query values and quoted secrets of `urls` masked.

    Valid JSON remains valid JSON.
    """
    if _is_json(text):
        return JSON_STRING.sub(_redact_json_string, text) if re.search("[@?=]", text) else text
    known_urls = [*urls, *(argument for argument in sys.argv if ":/" in argument)]
    known_urls += [value for name, value in os.environ.items() if URL_VARIABLE.fullmatch(name)]
    known_secrets = [value for name, value in os.environ.items() if SECRET_VARIABLE.fullmatch(name)]
    if password := os.environ.get("MLFLOW_TRACKING_PASSWORD"):  # as in a Basic auth header
        login = f"{os.environ.get('MLFLOW_TRACKING_USERNAME')}:{password}"
        known_secrets.append(b64encode(os.fsencode(login)).decode())
    pattern = _compile_secret_pattern(tuple(known_urls), tuple(known_secrets))
    return _redact_by_position(pattern.sub(MASK, text))


def extract_login(url: str) -> str:
    """Return the USER:PASSWORD part of `url`, even if it has unescaped reserved characters."""
    match = re.match(rf"(?is)(?:.*?{_SCHEME}|(?![/.~]|\w+:[/\\]))(.*)", url)
    if not match or re.match(f"(?i){_HOST}", match[1]):
        return ""
    return match[1].rpartition("@")[0]


def redact_record(record: logging.LogRecord) -> bool:
    """Redact the message and traceback of `record` in place. This is a logging filter."""
    with suppress(TypeError, ValueError):  # let logging report a bad format string
        message = logging.Formatter().format(record)  # includes the traceback
        if (redacted := redact_secrets(message)) != message:
            record.msg, record.args = redacted, None
            record.exc_info = record.exc_text = record.stack_info = None
    return True


@shared_contextmanager
def redact_logs() -> Iterator[None]:
    """Redact the records of `LOGGERS` within the block, whichever handlers receive them."""
    previous_factory = logging.getLogRecordFactory()
    _install_redacting_record_factory()
    try:
        yield
    finally:
        logging.setLogRecordFactory(previous_factory)


def redact_output() -> None:
    """Redact logs, stdout and stderr, including library output, usage errors and tracebacks.

    This lasts for the life of the process, so call it only at the start of warplab's own processes.
    """
    _install_redacting_record_factory()
    sys.stdout, sys.stderr = _RedactingStream(sys.stdout), _RedactingStream(sys.stderr)


def _install_redacting_record_factory() -> None:
    # A filter would not do: a logger's does not apply to its child loggers, and a handler's is lost
    # when these libraries replace their handlers on import.
    previous_factory = logging.getLogRecordFactory()

    def create_redacted_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = previous_factory(*args, **kwargs)
        if str(record.name).startswith(LOGGERS):
            redact_record(record)
        return record

    logging.setLogRecordFactory(create_redacted_record)


class _RedactingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact_secrets(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text, object_hook=lambda _: {}), dict | list)
    except ValueError:
        return False


def _redact_json_string(match: re.Match[str]) -> str:
    """Redact a JSON string by position only: a password such as "resnet18" must not alter keys."""
    if not re.search("[@?=]", match[0]):
        return match[0]
    value = json.loads(match[0])
    redacted = _redact_by_position(value)
    return match[0] if redacted == value else json.dumps(redacted)


def _redact_by_position(text: str) -> str:
    text = LOGIN.sub(lambda match: f"{match['scheme'] or ''}{MASK}@", text)
    return QUERY.sub(
        lambda match: match[1] + "&".join(map(_redact_query_parameter, match[2].split("&"))), text
    )


def _redact_query_parameter(pair: str) -> str:
    name, _, value = pair.partition("=")
    if name in PUBLIC_PARAMETERS:
        return pair
    return f"{name}={MASK}" if value.strip("=") else MASK


@lru_cache(maxsize=8)
def _compile_secret_pattern(urls: tuple[str, ...], secrets: tuple[str, ...]) -> re.Pattern[str]:
    """Return a pattern for `secrets` and the secrets of `urls`, in raw and escaped forms."""
    literals = [("", secret.strip(), "") for secret in secrets if _is_distinctive(secret.strip())]
    literals += [literal for url in urls for literal in _iter_url_secrets(url)]
    patterns = {
        (
            len(text),
            rf"{lookbehind or '(?<![a-z0-9])'}{re.escape(text)}{lookahead or '(?![a-z0-9])'}",
        )
        for lookbehind, secret, lookahead in literals
        for text in (secret, unquote(secret), repr(secret)[1:-1], quote(os.fsencode(secret)))
    }
    longest_first = [pattern for _, pattern in sorted(patterns, reverse=True)]
    return re.compile("|".join(longest_first) or "(?!)", re.IGNORECASE)  # hosts get lowercased


def _iter_url_secrets(url: str) -> Iterator[tuple[str, str, str]]:
    """Yield (lookbehind, secret, lookahead) for each secret in `url`. Patterns may be empty."""
    login = extract_login(url)
    user, _, password = login.partition(":")
    pairs = [pair.partition("=") for pair in url.replace(login, "", 1).partition("?")[2].split("&")]
    values = [value or name for name, _, value in pairs if name and name not in PUBLIC_PARAMETERS]
    yield from (("(?<==)", value, "") for value in values if not value.isalnum())
    yield from (
        ("", secret, "") for secret in (password or user, *values) if _is_distinctive(secret)
    )
    if _is_distinctive(user):  # a token, or a username that also occurs in home directory paths
        yield "", user, "(?=:)"
    if login:
        yield "", login, "(?=@)"
        # A server may echo the Basic auth header.
        yield "", b64encode(os.fsencode(unquote(login))).decode(), ""
    for secret in (password or user, *values):
        # URL parsers split at these characters and may quote a piece as the host, port or path.
        if len(pieces := re.split(r"[/?#@\\\[\]\s:]", secret)) > 1:
            yield from (("", piece, "") for piece in pieces if len(piece) > 3)


def _is_distinctive(secret: str) -> bool:
    """Return whether `secret` is unusual enough to be masked wherever it occurs.

    Masking a common word such as "mlflow" would garble the text and reveal the password.
    """
    return len(secret) > 5 and not re.fullmatch("[a-z]{,10}", secret)
