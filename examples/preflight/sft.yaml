# A sound job, as `trl sft --config` takes it.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: json
    data_files: examples/preflight/questions.jsonl
output_dir: runs/sft
max_length: 128
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
num_train_epochs: 2
learning_rate: 2e-5
eval_strategy: 'no'
