model: "{model}"
dataset: "{data}"
output_dir: "{output}"
model_type: llama
template: default
tuner_type: full
torch_dtype: bfloat16
attn_impl: flash_attention_2
max_length: 64
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
num_train_epochs: 1
use_hf: true
report_to: none
check_model: false  # It would ask a hub about the folder, for half a minute.
