"""A user's own files: an 8B model's folder with no weights, and conversations."""

import json
import random
from pathlib import Path

from seqcheck.tiny.models import byte_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ("amber", "basin", "cedar", "delta", "ember", "fjord", "grove", "juniper", "é", "中文")
CUT = 17
EMPTY = 41


def tokenizer():
    return byte_tokenizer(
        CHATML, ["<bos>", "<pad>", "<|im_start|>", "<|im_end|>"], [], "<|im_end|>"
    )


def model_folder(folder, vocabulary=512):
    made = tokenizer()
    made.save_pretrained(folder)
    # Releases of transformers before 5.0.0 know the class only by this name.
    settings = Path(folder, "tokenizer_config.json")
    settings.write_text(
        settings.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast")
    )
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "vocab_size": vocabulary,
        "eos_token_id": made.eos_token_id,
        "torch_dtype": "bfloat16",
    }
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def sentence(generator, words):
    return " ".join(generator.choices(WORDS, k=words))


def chats(count=60, *, planted=False, seed=0):
    """With `planted`, record CUT has a very long answer, and record EMPTY an empty one."""
    generator = random.Random(seed)
    records = []
    for number in range(1, count + 1):
        messages = [{"role": "system", "content": "Be brief."}] if number % 7 == 0 else []
        for turn in range(1 + (number % 5 == 0)):
            question = f"{sentence(generator, 3)} {number}.{turn}?"
            answer = generator.choice(["4", "a", "user", sentence(generator, 6)])
            messages += [{"role": "user", "content": question}]
            messages += [{"role": "assistant", "content": answer}]
        if planted and number in (CUT, EMPTY):
            messages[-1]["content"] = "very long " * 80 if number == CUT else ""
        records.append({"messages": messages})
    return records


def write(path, records):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def named(report):
    """Return the records that each finding names, by its rule and cause."""
    results = getattr(report, "results", report)
    return {(r.rule, r.cause): r.rows for r in results if r.is_finding}
