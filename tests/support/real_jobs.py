"""A user's own files: an 8B model's folder with no weights, and conversations."""

import json
import random
from pathlib import Path
from textwrap import dedent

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


ZERO_3 = {
    "zero_optimization": {"stage": 3},
    "bf16": {"enabled": "auto"},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": 8,
    "train_batch_size": 64,
}
EIGHT_GPUS = {
    "trl": (
        "trl sft --config job.yaml --num_processes 8",
        (),
        """
        model_name_or_path: model
        dataset_name: data
        max_length: {length}
        packing: true
        attn_implementation: flash_attention_2
        bf16: true
        per_device_train_batch_size: 1
        report_to: none
        """,
    ),
    "llamafactory": (
        "env NPROC_PER_NODE=8 llamafactory-cli train job.yaml",
        ("llamafactory==0.9.5", "transformers==5.5.4"),
        """
        model_name_or_path: model
        stage: sft
        do_train: true
        finetuning_type: full
        dataset: chats
        template: chatml
        cutoff_len: {length}
        neat_packing: true
        flash_attn: fa2
        bf16: true
        per_device_train_batch_size: 1
        report_to: none
        """,
    ),
    "axolotl": (
        "env AXOLOTL_DO_NOT_TRACK=1 axolotl train job.yaml",
        ("axolotl==0.19.0", "deepspeed==0.20.4"),
        """
        base_model: model
        datasets: [{{path: data/train.jsonl, ds_type: json, type: chat_template}}]
        chat_template: tokenizer_default
        sequence_len: {length}
        sample_packing: true
        attn_implementation: flash_attention_2
        bf16: true
        micro_batch_size: 1
        learning_rate: 2.0e-5
        dataset_num_proc: 2
        """,
    ),
    "swift": (
        "env NPROC_PER_NODE=8 swift sft job.yaml",
        ("ms-swift==4.6.0",),
        """
        model: model
        model_type: llama
        template: chatml
        dataset: data/train.jsonl
        tuner_type: full
        max_length: {length}
        packing: true
        attn_impl: flash_attention_2
        torch_dtype: bfloat16
        per_device_train_batch_size: 1
        check_model: false
        report_to: none
        """,
    ),
}
"""Each trainer's command, pins and config."""


def write_job(trainer, length):
    """Write the trainer's files in the working folder, and return its command and pins."""
    command, pins, config = EIGHT_GPUS[trainer]
    shared = "output_dir: out\ndeepspeed: zero3.json\ngradient_accumulation_steps: 8\n"
    Path("job.yaml").write_text(dedent(config).format(length=length) + shared)
    Path("zero3.json").write_text(json.dumps(ZERO_3))
    if trainer == "llamafactory":
        tags = {f"{key}_tag": key for key in ("role", "content", "user", "assistant", "system")}
        form = {"formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
        described = {"chats": {"file_name": "train.jsonl", **form}}
        Path("data/dataset_info.json").write_text(json.dumps(described))
    return command.split(), pins
