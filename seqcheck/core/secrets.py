"""Masks passwords, tokens and keys in what seqcheck stores.

A secret is recognised by its name (`--hub_token X`), by its place (in a URL), or by looking random.
A secret that was seen in the environment, a command or a config is then masked in any text.
"""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

MASK = "***"
_ALWAYS = re.compile(
    "secret|passw(or)?d|passphrase|credential|api_?key|authorization|cookie|webhook|connection_str"
)
"""Words that mark a secret anywhere in a name."""
_LAST = re.compile(r"(^|_)(\w*token|key|auth|pat|pass|sig|signature|dsn|pwd?)(_\d+)?$")
"""Words that mark a secret at the end of a name."""
_OF_TRAINING = re.compile(
    r"(^|_)(eos|bos|eot|pad|padding|unk|sep|cls|mask|image|video|audio|start|end|stop|special|per"
    r"|max|next|last|first|input|output|label|text|prompt|response|chosen|rejected|messages?|json"
    r"|column|data|metric|sort|cache|forward|backward|think|reasoning|answer|split)_?(token|key|pass)$"
)
"""Names in training code that end in token, key or pass, and are no secret: `eos_token`."""
_NO_SECRET = re.compile(
    r"(?i)true|false|none|null|auto|\d{0,5}|[>|][-+]?|\W*|<.*>|\{\w*\}?|\$\{?[a-z_]+\}?"
)
"""Values that are switches, small numbers or placeholders."""
_NAME = re.compile(
    r"(?<![\w.-])(?P<name>--?[\w.-]{1,80}+(?=[\s\"'])|[\w.-]{1,80}+(?=\\?[\"']?[ \t]*[=:]))"
    r"""(?=(?P<between>\\?["']?[ \t]*[=:, ][ \t]*\\?["']?))"""
)
_VALUE = re.compile(r"""(?<=")[^"\n]+(?=")|(?<=')[^'\n]+(?=')|[^\s"']*[^\s"',;)\]}]""")
_LISTED = re.compile(r"(?<!\S)(?P<name>--[\w.-]{1,80}s)(?P<values>(?: +[^\s-]\S*){2,})")
"""A flag that takes several values."""
_BLOCK = re.compile(
    r"(?m)^( *+)(?P<name>[\w.-]{1,80}+): *[>|]?[-+]? *\r?\n(?P<values>(?:\1[ -].*\n?)+)"
)
"""A YAML key whose value is on the lines below it."""
_PLACED = re.compile(
    r"://(?:[^/\s:@]*:)?([^/\s\"']+)@|://[^/\s:@]*:(?!\d+/)([^@\s\"']+)@"
    r"|\b(?:Bearer|Basic) +([\w+/=.~-]{8,})"
    r"|(?:^|\s)(?:-u|--user)[ =]['\"]?[^\s:]+:([^\s\"']+)"
    r"|(-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*)"
    r"|\b((?:hf|gh[opsur]|github_pat|glpat|sk|xox[a-z]|wandb_v1)[_-](?=[\w-]{0,60}[A-Za-z\d]{16})[\w-]+"
    r"|A[KS]IA[A-Z\d]{16}|eyJ[\w-]{8,}\.[\w.-]+)"
)
"""Credentials in a URL, a header or `-u`, private keys, and tokens with a vendor's prefix."""
_LONG_WORD = re.compile(r"(?<![\w/@+-])[\w+-]{20,}+(?![/\\]|\.\w)")
_OF_A_REVISION = re.compile(r"(?i)(revision|commit|sha\d*|hash)\W{1,4}$")
_NOT_TEXT = frozenset(
    ("rule", "status", "cause", "kind", "role", "device", "backend", "versions", "passed_cases")
)
"""The fields that hold seqcheck's own words. They are never masked, even if a password is alike."""
_DATA = (".jsonl", ".csv", ".tsv", ".txt", ".parquet", ".arrow")
_LARGEST_CONFIG = 1 << 20
_SHORTEST = 6
"""A shorter secret is masked only beside its name, or else ordinary words would be too."""
_remembered: set[str] = set()


def remember_text(config: str) -> None:
    """Remember the secrets in a config's text, so that they are masked from now on."""
    _remembered.update(config[start:end] for start, end in _places(config, is_prose=False))


def remember_command(words: Sequence[str], files: Iterable[Path]) -> None:
    """Remember the secrets in a command, and in the scripts and configs that it names."""
    for before, word in zip(["", *words], words, strict=False):
        name, _, value = word.partition("=")
        if before.startswith("-") and "=" not in before and _is_secret(before, word):
            _remembered.add(word)
        if name.isidentifier() and _is_secret(name, value):
            _remembered.add(value)
        remember_text(word)
    for file in files:
        if file.suffix not in _DATA:
            remember_text(_text_of(file))


def masker() -> Callable[[str], str]:
    """Return a function that masks the secrets which are known now."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hugging_face = os.environ.get("HF_HOME") or os.path.join(cache_home, "huggingface")
    remember_text(_text_of(Path(".env")))
    values = {*_remembered, _text_of(Path(hugging_face, "token")).strip()}
    for name, value in os.environ.items():
        if _is_secret(name, value):
            values.add(value)
        values.update(value[start:end] for start, end in _places(value, is_prose=True))
    known = _pattern_of(value for value in values if len(value) >= _SHORTEST)

    @cache
    def mask(text: str) -> str:
        text = known.sub(MASK, text)
        parts = []
        done = 0
        for start, end in sorted(_places(text, is_prose=True)):
            if start >= done:
                parts += [text[done:start], MASK]
            done = max(done, end)
        return "".join([*parts, text[done:]])

    return mask


def masked(data: Any) -> Any:
    """Return JSON values with their secrets masked."""
    mask = masker()

    def walk(name: str, value: Any) -> Any:
        if name in _NOT_TEXT:
            return value
        if isinstance(value, dict):
            return {key: walk(str(key), item) for key, item in value.items()}
        if isinstance(value, list):
            return [walk(name, item) for item in value]
        if isinstance(value, str):
            return MASK if _is_secret(name, value) else mask(value)
        return value

    return walk("", data)


@cache
def _is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name.lstrip("-")).lower()
    return bool(_ALWAYS.search(words) or (_LAST.search(words) and not _OF_TRAINING.search(words)))


def _is_secret(name: str, value: str) -> bool:
    if not _is_secret_name(name) or _NO_SECRET.fullmatch(value) or value.startswith("--"):
        return False
    # A bare `key` that holds a word names a field, as in `key="completion"`.
    is_word = value.isalpha() and value.islower() and (len(value) < _SHORTEST or name == "key")
    if is_word and re.search("(?i)(token|key)$", name) and not _ALWAYS.search(name.lower()):
        return False
    return not ("/" in value and os.path.exists(value))


def _places(text: str, *, is_prose: bool) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each secret in a text.

    In prose, such as a message, `unknown key: labels` names no secret. In a config it would.
    """
    done = 0
    for found in _NAME.finditer(text):
        name = found["name"]
        if found.start() < done or not _is_secret_name(name):
            continue
        is_sentence = is_prose and found["between"].startswith(": ") and name.isalpha()
        if is_sentence and not _ALWAYS.search(name.lower()):
            continue
        value = _VALUE.match(text, found.end("between"))
        if value and _is_secret(name, value[0]):
            done = value.end()
            yield value.span()
    for found in _LISTED.finditer(text):
        if _ALWAYS.search(found["name"].lower()):
            yield from _items(found, r"\S+")
    for found in _BLOCK.finditer(text):
        if _is_secret_name(found["name"]):
            yield from _items(found, r"[^\s-].*")
    for found in _PLACED.finditer(text):
        yield found.span(found.lastindex or 0)
    for found in _LONG_WORD.finditer(text):
        before = text[max(found.start() - 20, 0) : found.start()]
        if _looks_random(found[0]) and not _OF_A_REVISION.search(before):
            yield found.span()


def _items(found: re.Match[str], item: str) -> Iterator[tuple[int, int]]:
    """Return the span of each `item` in the match's group `values`."""
    return (each.span() for each in re.compile(item).finditer(found.string, *found.span("values")))


def _looks_random(word: str) -> bool:
    """True if a word has a long part that mixes digits or cases, and is not made of words.

    That spares the names of classes and runs, which are words, and of models, with short parts.
    """
    part = max(re.split("[_+-]", word), key=len)
    if sum(map(len, re.findall("[A-Z][a-z]{3,}", part))) >= 0.4 * len(part):
        return False
    fewer = min(sum(map(str.isupper, part)), sum(map(str.islower, part)))
    return len(part) >= 20 and (len(re.findall(r"\d+", part)) >= 3 or fewer >= 0.3 * len(part))


def _pattern_of(values: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for the values, as a shell, JSON or a URL spells them, or cut short."""
    spellings = {
        spelling
        for value in values
        for spelling in (value, json.dumps(value)[1:-1], quote(value, safe=""), shlex.quote(value))
    }
    whole = [
        re.escape(each) if len(each) >= 12 else rf"(?<![^\W_]){re.escape(each)}(?![^\W_])"
        for each in sorted(spellings, key=len, reverse=True)
    ]
    cut = [rf"{re.escape(each[:16])}[\w+/=-]*" for each in spellings if _looks_random(each)]
    return re.compile("|".join([*whole, *cut, "(?!)"]))


def _text_of(file: Path) -> str:
    with suppress(OSError):
        if file.is_file() and file.stat().st_size <= _LARGEST_CONFIG:
            return file.read_text(errors="replace")
    return ""
