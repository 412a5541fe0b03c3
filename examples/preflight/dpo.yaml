# A sound job, as `trl dpo --config` takes it.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: json
    data_files: examples/preflight/pairs.jsonl
output_dir: runs/dpo
beta: 0.1
max_length: 128
per_device_train_batch_size: 2
num_train_epochs: 1
