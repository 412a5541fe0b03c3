# Sound on one rank and under DDP. Under ulysses.yaml it stops at the first batch.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: json
    data_files: examples/preflight/questions.jsonl
output_dir: runs/packing
max_length: 128
packing: true
pad_to_multiple_of: 2
per_device_train_batch_size: 1
num_train_epochs: 1
learning_rate: 2e-5
