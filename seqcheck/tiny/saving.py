"""Saves a tiny model of any architecture. It runs in a new process, on the pinned releases.

That process's arguments are the model's type, its vocabulary, a seed and the folder.
"""

import json
import re
import sys
from contextlib import suppress

from seqcheck.core.errors import Unsupported
from seqcheck.tiny.architectures import shrunk
from seqcheck.tiny.models import VOCABULARY, model_of


def save(model_type: str, vocabulary: int, seed: int, folder: str) -> None:
    import torch
    import transformers

    sizes = re.sub(rf'(vocab\w*": ){VOCABULARY}\b', rf"\g<1>{vocabulary}", shrunk(model_type))
    torch.manual_seed(seed)
    model = model_of(sizes)
    model.save_pretrained(folder)
    if "vision_config" in json.loads(sizes):
        # A trainer loads a multimodal model's processor, even to train on text.
        # Without torchvision there may be none, or a dummy in place of the whole mapping.
        with suppress(KeyError, ImportError, TypeError):
            found = transformers.IMAGE_PROCESSOR_MAPPING[type(model.config)]
            kinds = found.values() if isinstance(found, dict) else found
            next(filter(None, kinds))().save_pretrained(folder)


def main() -> None:
    try:
        save(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    except Unsupported as error:
        sys.exit(str(error))
