"""Finds a chat template by name, file or tokenizer, and probes what it expects of a record."""

import re
import traceback
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from seqcheck.core.errors import BadSetting, unknown
from seqcheck.tiny.models import byte_tokenizer
from seqcheck.trace.chats import after_an_answer, likeliest_end
from seqcheck.trace.pieces import REASONING_KEYS

_TAG = re.compile(r"<[|｜/]?[\w▁:｜/]+[|｜]?>|\[/?[A-Z_]{3,}\]")  # noqa: RUF001
_PLAIN_TAG = re.compile(r"</?[a-z_:]+>")


@dataclass(frozen=True)
class Template:
    text: str
    source: dict[str, Any] | str
    """The name of the template's tokenizer, or else the arguments of `byte_tokenizer`."""
    needs_parts: bool
    """True for a processor's template, which takes content only as a list of parts."""

    @property
    def reasoning_key(self) -> str:
        """The key from which the template reads a message's reasoning, or else the most usual."""
        read = (k for k in REASONING_KEYS if re.search(rf"""(?:\.|['"]){k}\b""", self.text))
        return next(read, REASONING_KEYS[0])


@cache
def shipped() -> dict[str, str]:
    """Return the templates of the installed TRL, by the names of their files."""
    files = sorted(Path(str(resources.files("trl")), "chat_templates").glob("*.jinja"))
    return {file.stem: file.read_text(encoding="utf-8") for file in files}


def marks_answers(text: str) -> bool:
    return bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", text))


def has_training_variant(text: str) -> bool:
    """Return whether TRL swaps this template for another under `assistant_only_loss`."""
    files = shipped()
    return any(files[n].strip() == text.strip() for n in files if f"{n}_training" in files)


@cache
def named(name: str) -> Template:
    """Load the template of a file, of a name that TRL ships, or of a tokenizer."""
    path = Path(name)
    if path.is_file():
        try:
            return bare(name, path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError) as error:
            raise BadSetting(f"Cannot read the template {name} as UTF-8: {error}.") from None
    if name in shipped():
        # TRL swaps a training variant in for its stock template, which inference goes on using.
        stock = shipped().get(name.removesuffix("_training"))
        return bare(name, shipped()[name], stock)
    if path.suffix in (".jinja", ".j2"):
        raise BadSetting(f"There is no template file {name}.")
    if "/" not in name and not path.is_dir():
        raise BadSetting(*unknown("template", name, shipped()).args)
    return _of_tokenizer(name)


def _of_tokenizer(name: str) -> Template:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        text = tokenizer.get_chat_template()
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise BadSetting(
            f"Cannot load a tokenizer with a chat template from {name}. {cause}"
        ) from None
    return Template(text, name, _needs_parts(name, tokenizer))


def bare(name: str, text: str, for_inference: str | None = None) -> Template:
    """Return a template that has no tokenizer, with the tags that its own text shows."""
    if not text.strip():
        raise BadSetting(f"The template {name} is empty.")
    probe = probe_with(text)
    needs_parts = _needs_parts(name, probe)
    after = after_an_answer(probe)
    # A template may build a tag from the role's name, so that its source does not spell it out.
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool") if "<|" in text]
    tags = list(dict.fromkeys([*_TAG.findall(text + after), *roles, "<think>", "</think>"]))
    end = likeliest_end(_TAG.findall(after)) or "<eos>"
    plain = [tag for tag in tags if _PLAIN_TAG.fullmatch(tag) and not likeliest_end([tag, ""])]
    special = [tag for tag in tags if tag not in plain]
    source = {"template": for_inference or text, "special": special, "tags": plain, "end": end}
    return Template(text, source, needs_parts)


def probe_with(text: str) -> Any:
    """Return a shared tokenizer of bytes, which has this template until the next call."""
    probe = _probe()
    probe.chat_template = text
    return probe


def end_of_answers(name: str, text: str) -> tuple[str, str]:
    """Return the token with which a template ends an answer, and any text that follows it."""
    source = bare(name, text).source
    assert isinstance(source, dict)
    return source["end"], after_an_answer(_probe()).partition(source["end"])[2].strip()


@cache
def _probe() -> Any:
    return byte_tokenizer("", [], [], "<eos>")


def is_from_template(error: BaseException) -> bool:
    """Return whether the error was raised while Jinja ran a template's own code."""
    frames = traceback.extract_tb(error.__traceback__)
    return any(frame.filename == "<template>" for frame in frames)


def _needs_parts(name: str, tokenizer: Any) -> bool:
    from jinja2 import TemplateSyntaxError

    def writes(content: Any) -> bool:
        try:
            chat = [{"role": role, "content": content} for role in ("user", "assistant")]
            return "probed" in tokenizer.apply_chat_template(chat, tokenize=False)
        except TemplateSyntaxError as error:
            raise BadSetting(f"Line {error.lineno} of the template {name}: {error}") from None
        except Exception as error:
            if is_from_template(error):  # The template refuses content of this form.
                return False
            raise BadSetting(f"Cannot apply the template {name}: {error}") from None

    return not writes("probed") and writes([{"type": "text", "text": "probed"}])
