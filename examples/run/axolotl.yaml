base_model: "{model}"
output_dir: "{output}"
dataset_prepared_path: "{output}/prepared"
datasets:
  - path: "{data}"
    ds_type: json
    type: chat_template
chat_template: tokenizer_default
sequence_len: 64
micro_batch_size: 2
gradient_accumulation_steps: 2
num_epochs: 1
learning_rate: 0.0001
optimizer: adamw_torch
bf16: true
tf32: false
dataset_num_proc: 1
attn_implementation: flash_attention_2
