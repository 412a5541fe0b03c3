"""The reward function behind `{reward}`. A command imports it, so it needs only Python itself."""

from __future__ import annotations

import json
import os
import re
from typing import Any

FOLDER = "SEQCHECK_REWARDS"


def reward_of(words: list[int]) -> float:
    """Return a reward that hardly any other completion has."""
    return sum((place + 1) * word for place, word in enumerate(words)) % 1009 / 250


def reward(prompts: list[Any], completions: list[Any], **others: Any) -> list[float]:
    """Return the rewards, and log the call, so that seqcheck knows what was sampled."""
    call = {
        name: [[int(number) for number in re.findall(r"t(\d+);", str(text))] for text in texts]
        for name, texts in (("prompts", prompts), ("completions", completions))
    }
    call["ids"] = [[int(token) for token in ids] for ids in others.get("completion_ids", ())]
    with open(os.path.join(os.environ[FOLDER], f"{os.getpid()}.rewards"), "a") as file:
        file.write(json.dumps(call) + "\n")
    return [reward_of(words) for words in call["completions"]]
