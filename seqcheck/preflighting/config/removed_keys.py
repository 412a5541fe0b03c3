"""Keys that earlier releases of TRL and transformers took, and that older recipes still have.

The lists cover transformers 4.45 to 5.2 and trl 0.12 to 1.8. A key counts as removed only if the
installed release lacks it.
"""

RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "max_seq_length": "max_length",
    "no_cuda": "use_cpu",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "push_to_hub_model_id": "hub_model_id",
    "push_to_hub_token": "hub_token",
    "torch_dtype": "dtype",
    "use_liger": "use_liger_kernel",
    "use_liger_loss": "use_liger_kernel",
}
"""These take the same value under their new name."""
_REPLACED = {
    "adafactor": "optim: adafactor",
    "dispatch_batches": "accelerator_config",
    "gradient_checkpointing_use_reentrant": "gradient_checkpointing_kwargs",
    "group_by_length": "train_sampling_strategy: group_by_length",
    "include_inputs_for_metrics": "include_for_metrics",
    "split_batches": "accelerator_config",
    "warmup_ratio": "warmup_steps, which takes a fraction too",
}
_OF_EVERY_TRAINER = {
    *_REPLACED, "evaluation_strategy", "fp16_backend", "fp16_opt_level", "fsdp_min_num_params",
    "fsdp_transformer_layer_cls_to_wrap", "half_precision_backend", "include_tokens_per_second",
    "jit_mode_eval", "logging_dir", "mp_parameters", "no_cuda", "overwrite_output_dir",
    "past_index", "per_gpu_eval_batch_size", "per_gpu_train_batch_size", "push_to_hub_model_id",
    "push_to_hub_organization", "push_to_hub_token", "ray_scope", "save_safetensors", "torch_dtype",
    "torchdynamo", "tpu_metrics_debug", "tpu_num_cores", "use_ipex", "use_legacy_prediction_loop",
    "use_mps_device",
}  # fmt: skip
_OF_DPO_AND_KTO = _OF_EVERY_TRAINER | {
    "base_model_attribute_name", "generate_during_eval", "is_encoder_decoder", "label_pad_token_id",
    "max_completion_length", "max_prompt_length", "padding_value", "ref_model_init_kwargs",
    "use_liger_loss",
}  # fmt: skip
_OF_SAMPLING = _OF_EVERY_TRAINER | {
    "max_prompt_length", "use_liger_loss", "vllm_device", "vllm_dtype", "vllm_max_model_len",
    "vllm_enable_prefix_caching", "vllm_guided_decoding_regex", "wandb_log_unique_prompts",
}  # fmt: skip
BY_KIND = {
    "sft": _OF_EVERY_TRAINER | {
        "chars_per_token", "dataset_batch_size", "max_seq_length", "num_of_sequences", "use_liger",
    },
    "dpo": _OF_DPO_AND_KTO | {
        "force_use_ref_model", "max_target_length", "model_adapter_name", "ref_adapter_name",
        "reference_free", "rpo_alpha", "tools", "use_logits_to_keep", "use_num_logits_to_keep",
    },
    "grpo": _OF_SAMPLING,
    "rloo": _OF_SAMPLING,
    "reward": _OF_EVERY_TRAINER,
    "kto": _OF_DPO_AND_KTO | {"truncation_mode"},
}  # fmt: skip


def remedy(key: str) -> str:
    instead = RENAMED.get(key) or _REPLACED.get(key)
    return f"{key}: use {instead}." if instead else f"{key}: remove it."
