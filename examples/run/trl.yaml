# seqcheck run -- trl sft --config {config:examples/run/trl.yaml}
model_name_or_path: "{model}"
dataset_name: "{data_folder}"
output_dir: "{output}"
num_train_epochs: 1
gradient_accumulation_steps: 2
use_cpu: true
bf16: false
report_to: none
