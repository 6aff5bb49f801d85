"""Keeping secrets out of the commands and settings that we store and log.

A secret is known by the name that it is given under, by its place in a URL, or by its issuer's prefix. Where it is
unclear how far one reaches, more is masked and not less.
"""

import json
import re
import shlex
from collections.abc import Iterable
from typing import Any

MASK = "***"

# How the name of a secret ends, once it is in snake case. An engine also takes a flag that is cut short.
_SECRET_NAME = re.compile(
    r"""(
        keys? | (?<!per_)token | secrets? | passw(or)?ds? | passphrase | credentials? | authorization | signature
        | cookie | connection_string | headers
        | (^|_)(pass|pwd|pw|auth|sig|sas|pat|jwt|bearer|creds)
        | (api|auth|access|hf)_tokens | api_ke? | hf_t(o|ok|oke)?
    )(_(id|value|b64|base64|json))?_?\d*$""",
    re.VERBOSE,
)
_WORD_BREAK = re.compile(r"[-.]|(?<=[a-z])(?=[A-Z])")
# `--name value`, `name=value` and `name: value`, with any quotes round the name.
_NAMED = re.compile(
    r"""(?<![\w.-])(?:(?P<flag>--[\w.-]++)\+?[\\'",]*+(?:[\s=]|$)|(?P<name>[\w.-]++)[\\'"]*+\s*+[=:])"""
)
# Up to the last @, since a password may hold one.
_URL_USER = re.compile(r"(?<=://)(?:[^\s/@:]*+:(?!\d+/)\S*|[^\s/]+)(?=@)")
_ISSUED_TOKEN = re.compile(r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|sk-[\w-]{30,})|(?<=\b[Bb]earer )\S+")
_SHELL_WORD = re.compile(r"""(?:[^\s'"\\]|\\.|'[^']*+'|"(?:\\.|[^"\\])*+"|['"\\])++""", re.DOTALL)
_FLAG = re.compile(r"--[A-Za-z]")


def is_secret_name(name: str) -> bool:
    """Takes the name of a flag, a variable, a header or a field."""
    return _SECRET_NAME.search(_WORD_BREAK.sub("_", name).lower()) is not None


def holds_secret(text: str) -> bool:
    """Takes a command, or a whole file in TOML or JSON that has commands in it."""
    return bool(_first_secret_name(text) or _URL_USER.search(text) or _ISSUED_TOKEN.search(text))


def masked(command: str) -> str:
    """Returns a command without its secrets. The other words stay as they were typed."""
    words: list[str] = []
    is_value = False
    for typed in _SHELL_WORD.findall(command):
        word = _unquoted(typed)
        # Values run up to the next flag, since vLLM's --api-key takes several.
        if is_value and not _FLAG.match(word):
            continue
        shown, is_value = _masked_word(word)
        if is_value:
            words += [shown, MASK]
        elif shown == word:
            words.append(typed)
        else:
            words.append(shlex.quote(shown) if typed != word else shown)
    return " ".join(words) if MASK in "".join(words) else command


def with_keys_masked(settings: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {name: _masked_setting(value) for name, value in settings if not name.endswith("_key")}


def _masked_setting(value: Any) -> Any:
    if isinstance(value, str):
        return masked(value)
    if type(value) in (list, tuple):
        return type(value)(map(_masked_setting, value))
    return with_keys_masked(value.items()) if isinstance(value, dict) else value


def _unquoted(typed: str) -> str:
    try:
        return "".join(shlex.split(typed))
    except ValueError:
        return typed


def _masked_word(word: str) -> tuple[str, bool]:
    """Returns what to show, and whether the next words are a secret's value."""
    named = _first_secret_name(word)
    if named and named["flag"] and named.start() == 0:
        return named["flag"], True
    if named and named.end() == len(word) and not word.endswith("="):
        return _masked_unnamed(word), True
    head, brace, rest = word.partition("{")
    if brace and not holds_secret(head):
        try:
            content = json.loads(brace + rest)
            shown = _masked_json(content)
            return (word if shown == content else head + json.dumps(shown, separators=(",", ":"))), False
        except (ValueError, RecursionError):
            pass
    return _masked_text(word), False


def _masked_json(content: Any) -> Any:
    if isinstance(content, dict):
        return {name: MASK if is_secret_name(name) else _masked_json(value) for name, value in content.items()}
    if isinstance(content, list):
        return MASK if holds_secret(json.dumps(content)) else content
    return _masked_text(content) if isinstance(content, str) else content


def _masked_text(text: str) -> str:
    """With its quoting unknown, all that follows a secret's name may be its value."""
    text = _masked_unnamed(text)
    named = _first_secret_name(text)
    return text[: named.end()] + MASK if named else text


def _masked_unnamed(text: str) -> str:
    return _ISSUED_TOKEN.sub(MASK, _URL_USER.sub(MASK, text))


def _first_secret_name(text: str) -> re.Match[str] | None:
    return next((match for match in _NAMED.finditer(text) if is_secret_name(match["flag"] or match["name"])), None)
