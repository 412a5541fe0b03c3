model: "{model}"
output_dir: "{output}"
template: qwen3_nothink
flash_attn: flash_attention_2
micro_batch_size: 2
global_batch_size: 4
cutoff_len: 64
num_train_epochs: 1
batching_workers: 0
dist_config: { name: fsdp2, cp_mode: ulysses, cp_size: 2 }
