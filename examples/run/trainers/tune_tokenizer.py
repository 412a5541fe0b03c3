"""torchtune has a tokenizer for each family of models, and none of them reads `{model}`'s."""

from typing import Any

from torchtune.modules.transforms.tokenizers import HuggingFaceBaseTokenizer


class Tokenizer(HuggingFaceBaseTokenizer):
    pad_id = 0

    def __call__(self, sample: dict[str, Any]) -> dict[str, list[Any]]:
        """Return a conversation's tokens, and which of them are not trained on."""
        tokens = []
        mask = []
        for message in sample["messages"]:
            is_answer = message.role == "assistant"
            ids = self.encode(message.text_content, add_bos=False, add_eos=is_answer)
            tokens += ids
            mask += [message.masked] * len(ids)
        return {"tokens": tokens, "mask": mask}
