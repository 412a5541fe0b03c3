"""Makes each transformers model that a process builds or loads a tiny copy, with its vocabulary.

The copy's weights are saved to a folder, from which the real `from_pretrained` loads them. So
ZeRO-3, FSDP and the choice of attention go their usual way, and every rank gets the same weights.
"""

from __future__ import annotations

import copy
import json
import math
import os
import tempfile
import threading
from contextlib import suppress
from fnmatch import fnmatch
from typing import Any

from ..observer.imports import after_import
from ..stand_ins.gpu.packages import pretend_installed
from ..stand_ins.gpu.patching import CannotPretend, wrapping
from ..stand_ins.scaling import Note
from .config_sizes import HEAD, sizes_to_try

_WEIGHTS = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx", "*.h5", "*.msgpack"]
_OF_THE_HUB = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_OF_THE_WEIGHTS = (
    "quantization_config", "load_in_4bit", "load_in_8bit", "device_map", "max_memory", "variant",
    "use_safetensors", "gguf_file", "state_dict", "adapter_kwargs", "_commit_hash", "config",
)  # fmt: skip


def load_tiny_copies(folder: str, note: Note) -> None:
    """The copies are saved under `folder`."""
    after_import("transformers.modeling_utils", _Copier(folder, note).install)
    for hub in ("huggingface_hub._snapshot_download", "modelscope.hub.snapshot_download"):
        after_import(hub, _download_no_weights)
    after_import("huggingface_hub.file_download", _refuse_weights)
    after_import("peft.peft_model", _read_no_adapter)
    pretend_installed("bitsandbytes", "0.49.0")


def _download_no_weights(hub: Any) -> None:
    @wrapping(hub, "snapshot_download")
    def download(real: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("repo_type") in (None, "model"):
            own = kwargs.get("ignore_patterns") or []
            kwargs["ignore_patterns"] = [*([own] if isinstance(own, str) else own), *_WEIGHTS]
        return real(*args, **kwargs)


def _refuse_weights(hub: Any) -> None:
    @wrapping(hub, "hf_hub_download")
    def download(real: Any, repo_id: str, filename: str, **kwargs: Any) -> Any:
        is_weights = any(fnmatch(filename, pattern) for pattern in _WEIGHTS)
        if is_weights and kwargs.get("repo_type") in (None, "model"):
            raise CannotPretend(
                f"The job downloads {filename} by itself, and a preflight downloads no weights. "
                "Only a model that transformers loads gets a tiny copy."
            )
        return real(repo_id, filename, **kwargs)


def _read_no_adapter(module: Any) -> None:
    module.load_peft_weights = lambda *_, **__: {}


class _Copier:
    def __init__(self, folder: str, note: Note) -> None:
        self._folder = folder
        self._note = note
        self._thread = threading.local()

    @property
    def _heads(self) -> int:
        """TP and Ulysses split the heads over the ranks."""
        return math.lcm(4, int(os.environ.get("WORLD_SIZE", "1")))

    def install(self, module: Any) -> None:
        base = module.PreTrainedModel
        real_load = base.from_pretrained.__func__

        def from_pretrained(
            kind: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
        ) -> Any:
            return self._load(real_load, kind, pretrained_model_name_or_path, args, kwargs)

        base.from_pretrained = classmethod(from_pretrained)

        @wrapping(base, "__init__")
        def build(real: Any, model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
            """A model may be built from a config alone. Its class goes on to read that object."""
            width = getattr(config.get_text_config(), "hidden_size", 0)
            if width > HEAD * self._heads and not vars(self._thread).get("is_copying"):
                vars(config).update(vars(self._tiny(type(model), config).config))
            real(model, config, *args, **kwargs)

    def _load(self, real: Any, kind: Any, name: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        import torch
        from transformers import GenerationConfig

        place = {key: kwargs.pop(key) for key in _OF_THE_HUB if kwargs.get(key)}
        config: Any = kwargs.get("config")
        if not hasattr(config, "to_dict"):
            own = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
            config, kwargs = kind.config_class.from_pretrained(
                config or name, return_unused_kwargs=True, **place, **kwargs
            )
            kwargs.update(own)
        quantised = [kwargs.get(key) for key in _OF_THE_WEIGHTS[:3]]
        if any(quantised) or getattr(config, "quantization_config", None):
            self._note("no quantisation")
        tiny = self._tiny(kind, config)
        rest = {key: value for key, value in kwargs.items() if key not in _OF_THE_WEIGHTS}
        folder = tempfile.mkdtemp(prefix="copy-", dir=self._folder)
        tiny.config.save_pretrained(folder)
        torch.save(tiny.state_dict(), os.path.join(folder, "pytorch_model.bin"))
        self._thread.is_copying = True
        try:
            loaded = real(kind, folder, *args, config=tiny.config, **rest)
        finally:
            self._thread.is_copying = False
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = str(name)
        stops = getattr(config.get_text_config(), "eos_token_id", None)
        with suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(name, **place)
            stops = model.generation_config.eos_token_id
        with open(os.path.join(folder, "stops.json"), "w") as file:
            json.dump(stops, file)
        return loaded

    def _tiny(self, kind: Any, config: Any) -> Any:
        """Return a tiny model of the class. Its config differs from `config` only in its sizes."""
        import torch

        errors = []
        self._thread.is_copying = True
        try:
            for sizes in sizes_to_try(config, self._heads, is_default=False, tokens=None):
                try:
                    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                        torch.default_generator.manual_seed(0)
                        small = _with_sizes(config, sizes)
                        model = kind(_with_plain_attention(small))
                        _fill_padding_rows(model)
                except Exception as error:
                    errors.append(error)
                    continue
                model.config = small
                self._note(f"a tiny copy of {kind.__name__}, with new weights")
                return model
        finally:
            self._thread.is_copying = False
        raise CannotPretend(f"No tiny copy of {kind.__name__} can be built: {errors[0]}")


def _fill_padding_rows(model: Any) -> None:
    """A new table has zeros for the pad token, which may be the end token too.

    In a tied head, a label with so small a row barely shows in the hidden state's gradient.
    """
    for table in model.modules():
        if getattr(table, "padding_idx", None) is not None and hasattr(table, "weight"):
            weight = table.weight.detach()
            if len(weight) > 1 and not weight.is_meta:  # ZeRO-3 may have taken it away.
                weight[table.padding_idx].normal_(std=float(weight.std()))


def _with_sizes(config: Any, sizes: dict[str, Any]) -> Any:
    small = type(config)(**copy.deepcopy(sizes))
    small._attn_implementation = config._attn_implementation
    small.name_or_path = config.name_or_path
    for name in ("dtype", "torch_dtype", "use_cache"):
        if name in vars(config):
            setattr(small, name, getattr(config, name))
    return small


def _with_plain_attention(config: Any) -> Any:
    """The model that gives the weights is in float32 on the CPU, which flash attention refuses."""
    plain = copy.deepcopy(config)
    plain._attn_implementation = "eager"
    return plain
