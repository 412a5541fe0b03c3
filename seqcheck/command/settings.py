"""What `--set` can say about a command."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args, get_type_hints

from seqcheck.core.case import Value
from seqcheck.core.errors import BadSetting, unknown
from seqcheck.core.policy import Policy

Format = Literal[
    "prompt_completion",
    "text",
    "messages",
    "conversational_prompt_completion",
    "alpaca",
    "sharegpt",
    "preference",
    "unpaired",
    "prompt",
    "conversational_prompt",
]
PROMPTS = ("prompt", "conversational_prompt")
"""The formats for a command that samples its own completions."""
CHATS = ("messages", "sharegpt", "conversational_prompt_completion")
MOST_RECORDS = 5_000
_POLICIES = (
    "max_length", "truncation_mode", "overflow", "keeps_eos", "pads_only", "cross_documents",
    "drops_unsupervised", "first_position", "positions_run_on", "dp_tail", "loss",
)  # fmt: skip
"""The others describe a batch's fields, and a command is judged by what they come to."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    format: Format = "prompt_completion"
    records: int = 50
    """Even, so that two ranks get as many each. Every usual step size leaves a short last step,
    and batches of 2, 4 or 8 leave an odd number of micro-batches."""
    turns: Literal[1, 2] = 2
    """The most answers in a conversation."""
    bos: bool = False
    """The tokenizer adds a start token."""
    pad_token: bool = True
    template: str | None = None
    """A chat template's name or file, or a tokenizer that has it."""
    model_type: str | None = None
    teacher: bool = False
    """The command distils `{teacher}` into `{model}`."""
    rows_per_step: int | None = None
    supervise: Literal["completions", "last_completion", "all"] = "completions"
    attention_window: int | None = None
    """Some layers are meant to see only so many tokens, the position's own among them."""
    policy: Policy = Policy()  # noqa: RUF009
    given: frozenset[str] = frozenset()
    """The names that the user has set."""

    @classmethod
    def of(cls, given: Mapping[str, Value]) -> "Settings":
        own = {field.name for field in fields(cls)} - {"policy", "given"}
        hints = get_type_hints(cls)
        for name, value in given.items():
            if name not in {*own, *_POLICIES}:
                raise BadSetting(*unknown("setting", name, {*own, *_POLICIES}).args)
            if name == "records":
                if type(value) is not int or not 1 <= value <= MOST_RECORDS:
                    raise BadSetting(f"Cannot set records={value}. Use 1 to {MOST_RECORDS:,}.")
            elif name in ("template", "model_type"):
                if type(value) is not str:
                    raise BadSetting(f"Cannot set {name}={value}. Give a name.")
            elif name in ("attention_window", "rows_per_step"):
                if type(value) is not int or value < 1:
                    raise BadSetting(f"Cannot set {name}={value}. Use a whole number from 1 up.")
            elif name in own and value not in (choices := get_args(hints[name]) or (False, True)):
                allowed = " or ".join(str(choice).lower() for choice in choices)
                raise BadSetting(f"Cannot set {name}={value}. Use {allowed}.")
        has_own_weights = given.get("format") in ("preference", "unpaired", *PROMPTS)
        policy = Policy(loss="any") if has_own_weights or given.get("teacher") else Policy()
        try:
            policy = policy.declaring({k: v for k, v in given.items() if k in _POLICIES})
        except ValueError as error:
            raise BadSetting(f"Cannot declare that policy: {error}.") from None
        usual = cls(policy=policy, given=frozenset(given))
        if given.get("format") == "text":
            usual = replace(usual, supervise="all")
        chosen: dict[str, Any] = {name: value for name, value in given.items() if name in own}
        return replace(usual, **chosen)
