output_dir: "{output}"
model:
  _component_: torchtune.models.llama3.llama3
  vocab_size: 512
  num_layers: 2
  num_heads: 4
  num_kv_heads: 4
  embed_dim: 64
  intermediate_dim: 64
  max_seq_len: 64
tokenizer:
  _component_: tune_tokenizer.Tokenizer
  tokenizer_json_path: "{model}/tokenizer.json"
  tokenizer_config_json_path: "{model}/tokenizer_config.json"
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: "{model}"
  checkpoint_files: [model.safetensors]
  output_dir: ${output_dir}
  model_type: LLAMA3
dataset:
  _component_: torchtune.datasets.instruct_dataset
  source: json
  data_files: "{data}"
  column_map: { input: prompt, output: completion }
optimizer: { _component_: torch.optim.AdamW, lr: 2e-5 }
loss: { _component_: torchtune.modules.loss.CEWithChunkedOutputLoss, num_output_chunks: 2 }
metric_logger: { _component_: torchtune.training.metric_logging.StdoutLogger }
batch_size: 2
gradient_accumulation_steps: 2
epochs: 1
max_steps_per_epoch: null
shuffle: true
seed: 0
resume_from_checkpoint: false
device: cuda
dtype: bf16
