"""Keeps a preflight's run short: it reads the loader, and runs the model on a few batches alone."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn.modules import module as modules

from .files import append
from .forward import is_lookup, rows_of
from .loaders import Loaders
from .ranks import place
from .startup import VARIABLE
from .text import Tokenizers

BYTES_FOR_A_LOGIT = 16
"""A loss holds its logits twice in half precision, and three times in float32."""
_LOGITS_AT_ONCE = 340_000_000
"""A row of 2,048 tokens, at a vocabulary of 166,000."""
_LOGITS_IN_ALL = 1_000_000_000
_MOST_PARAMETERS = 1_500_000_000


class Skim:
    """Works in one process of a command. The ranks together may use `memory` bytes for logits.

    With `most_passes`, the loader is not read ahead, and the job trains for about that long.
    """

    def __init__(
        self, folder: str, memory: int, most_passes: int, note: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._memory = memory
        self._note = note
        self._has_read = bool(most_passes)
        self._most_passes = most_passes or math.inf
        self._most_logits = _LOGITS_IN_ALL * (5 if most_passes else 1)
        self._tokenizers = Tokenizers(lambda _: None)
        self._vocabulary = 0
        self._parameters = 0
        self._logits = 0
        self._passes = 0
        self.loaders = Loaders(folder, self._most_cells, self._note_cut)
        modules.register_module_parameter_registration_hook(self._note_parameter)
        modules.register_module_forward_pre_hook(self._before_module)

    def _most_cells(self) -> float:
        return _LOGITS_AT_ONCE / max(self._vocabulary, 1)

    def _note_cut(self) -> None:
        self._note("the model gets only the first records of a large batch")

    def _refuse(self, message: str) -> NoReturn:
        append(self._folder, "refusal", message)
        raise MemoryError(message)

    def _note_parameter(self, module: Any, _name: str, parameter: Any) -> None:
        self._vocabulary = max(self._vocabulary, getattr(module, "num_embeddings", 0))
        self._parameters += 0 if parameter is None else parameter.numel()
        if self._parameters > _MOST_PARAMETERS:
            self._refuse(
                f"The job builds a model of over {_MOST_PARAMETERS:,} parameters without "
                "transformers, so no tiny copy can stand in. Make its config small, or check it "
                "with `seqcheck run`."
            )

    def _before_module(self, module: Any, args: tuple[Any, ...]) -> None:
        if self.loaders.depth or not torch.is_grad_enabled():
            return
        if is_lookup(module, args) and rows_of(module) >= self._vocabulary:
            self._before_pass(args[0], rows_of(module))
        if not self._has_read and (self._passes or place()["world"] > 1):
            self._has_read = self.loaders.read_training()

    def _before_pass(self, ids: Any, vocabulary: int) -> None:
        self._require_memory(ids, vocabulary)
        if not self._passes and (tokenizer := self._tokenizers.fitting(ids, vocabulary)):
            append(self._folder, "tokenizer", json.dumps(_described(tokenizer)))
        self._passes += 1
        is_spent = self._logits > self._most_logits or self._passes > self._most_passes
        if is_spent and self._passes > 2:
            self._note(f"it was stopped after {self._passes - 1} micro-batches")
            append(json.loads(os.environ[VARIABLE])["folder"], "stopped", "1")
            while True:  # seqcheck ends all ranks.
                time.sleep(60)
        self._logits += ids.numel() * vocabulary

    def _require_memory(self, ids: Any, vocabulary: int) -> None:
        ranks = place()["world"]
        for_a_token = BYTES_FOR_A_LOGIT * vocabulary * ranks
        if ids.numel() * for_a_token <= self._memory:
            return
        fitting = self._memory // for_a_token
        fitting = 1 << max(fitting.bit_length() - 1, 0)
        shape = " x ".join(f"{size:,}" for size in ids.shape)
        on_one = ids.numel() * for_a_token <= self._memory * ranks
        self._refuse(
            f"A micro-batch of {shape} tokens would not fit in memory. At a vocabulary of "
            f"{vocabulary:,}, its logits take about {ids.numel() * for_a_token / 1e9:.1f} GB on "
            f"{ranks} rank{'s' * (ranks > 1)}, and {self._memory / 1e9:.1f} GB are free. For the "
            f"preflight, lower the job's length limit or batch size to {fitting:,} tokens in a "
            f"micro-batch{', or give --gpus 1' * on_one}."
        )


def _described(tokenizer: Any) -> dict[str, Any]:
    """Return the arguments that rebuild the tokenizer, as the job has changed it."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template", "name_or_path")
    described = {name: getattr(tokenizer, name, None) for name in names}
    return {**described, "backend": backend and backend.to_str()}
