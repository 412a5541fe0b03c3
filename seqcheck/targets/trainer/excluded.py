"""The fields of trainers' configs that are not searched, by reason, in every supported release.

A trainer whose options have a field of one of these names searches it all the same.
"""

OF_TRAINERS = {
    "it only logs, reports or uploads": """
        logging_strategy logging_steps logging_first_step logging_dir log_on_each_node log_level
        log_level_replica logging_nan_inf_filter disable_tqdm report_to run_name project debug
        trackio_space_id trackio_bucket_id trackio_static_space_id skip_memory_metrics
        include_num_input_tokens_seen include_tokens_per_second tpu_metrics_debug push_to_hub
        hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision
        push_to_hub_model_id push_to_hub_organization push_to_hub_token generate_during_eval
    """,
    "it acts after the gradient, which seqcheck reads off a plain SGD step": """
        learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio optim
        optim_args optim_target_modules weight_decay adam_beta1 adam_beta2 adam_epsilon adafactor
        max_grad_norm sync_ref_model ref_model_mixup_alpha ref_model_sync_steps
    """,
    "it says when to evaluate or where checkpoints go, which seqcheck decides": """
        output_dir overwrite_output_dir eval_strategy evaluation_strategy eval_steps eval_delay
        eval_on_start save_strategy save_only_model save_on_each_node save_total_limit
        save_safetensors enable_jit_checkpoint load_best_model_at_end metric_for_best_model
        greater_is_better restore_callback_states_from_checkpoint do_train do_predict
    """,
    "the layout, the device and the engine decide it": """
        use_cpu no_cuda use_mps_device local_rank ddp_backend ddp_timeout ddp_bucket_cap_mb
        ddp_find_unused_parameters ddp_broadcast_buffers ddp_static_graph fsdp fsdp_config
        fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap deepspeed parallelism_config tp_size
        tpu_num_cores mp_parameters ray_scope use_configured_state gradient_accumulation_kwargs
    """,
    "it chooses kernels, precision or memory, and needs a GPU or another package": """
        fp16 bf16_full_eval fp16_full_eval tf32 fp16_backend fp16_opt_level half_precision_backend
        torch_compile torch_compile_backend torch_compile_mode torchdynamo jit_mode_eval use_ipex
        use_liger_kernel liger_kernel_config use_liger use_liger_loss torch_empty_cache_steps
        activation_offloading auto_find_batch_size full_determinism dataloader_pin_memory
        non_blocking activation_checkpointing_kwargs gradient_checkpointing_kwargs
    """,
    "it is about loading a model or a template from files": """
        model_init_kwargs ref_model_init_kwargs trust_remote_code chat_template_path
        base_model_attribute_name model_adapter_name ref_adapter_name force_use_ref_model
        is_encoder_decoder past_index tools
    """,
    "it adds noise or an auxiliary loss, so a step could not be repeated": """
        neftune_noise_alpha disable_dropout router_aux_loss_coef
    """,
    "it is a constant in the formula for one example's loss": """
        beta loss_weights f_alpha_divergence_coef discopop_tau desirable_weight undesirable_weight
        reference_free
    """,
    "another option varies it": """
        seed accelerator_config activation_checkpointing per_device_eval_batch_size max_seq_length
        per_gpu_train_batch_size per_gpu_eval_batch_size pad_token padding_value
    """,
    "it names a column or a token, and generated rows use the default": """
        label_names length_column_name eos_token label_pad_token_id
    """,
    "it is documented to give up what the rules require": """
        ignore_data_skip even_batches dataset_kwargs
    """,
    "each case would take seconds, to start processes that import torch": """
        dataloader_multiprocessing_context
    """,
    "it is removed from later releases, and keeps its default here": """
        max_prompt_length max_completion_length chars_per_token num_of_sequences dataset_batch_size
        rpo_alpha use_logits_to_keep use_num_logits_to_keep use_legacy_prediction_loop
        truncation_mode
    """,
    "it is searched in the trainers that use it": """
        label_smoothing_factor dataset_num_proc
    """,
    "it only affects what compute_metrics is given, which transformers.trainer searches": """
        prediction_loss_only eval_do_concat_batches eval_use_gather_object eval_accumulation_steps
        batch_eval_metrics include_for_metrics include_inputs_for_metrics
    """,
}

OF_ROLLOUTS = {
    "it only logs, reports or uploads": OF_TRAINERS["it only logs, reports or uploads"]
    + """
        log_completions log_multimodal num_completions_to_print log_unique_prompts
        log_completions_hub_repo wandb_log_unique_prompts
    """,
    "it is about sampling, which is scripted": """
        top_p top_k min_p generation_kwargs repetition_penalty cache_implementation temperature
        ds3_gather_for_generation use_transformers_paged use_transformers_continuous_batching
        transformers_continuous_batching_config chat_template_kwargs max_tool_calling_iterations
    """,
    "it needs vLLM": """
        use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_structured_outputs_regex
        vllm_guided_decoding_regex vllm_server_base_url vllm_server_host vllm_server_port
        vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length
        vllm_tensor_parallel_size vllm_importance_sampling_correction vllm_importance_sampling_mode
        vllm_importance_sampling_cap vllm_importance_sampling_clip_min
        vllm_importance_sampling_clip_max
    """,
    "it acts only once the policy has moved from the one that sampled": """
        epsilon epsilon_high delta sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_k_neg
        vespo_lambda_pos vespo_lambda_neg off_policy_mask_threshold use_bias_correction_kl
    """,
    "it gives weights or advantages that seqcheck has no formula for": """
        top_entropy_quantile entropy_coef use_adaptive_entropy entropy_coef_min entropy_coef_max
        entropy_coef_delta entropy_target multi_objective_aggregation reward_clip_range
    """,
    "it follows from other options here": """
        generation_batch_size reward_weights max_length
    """,
    "it is about the loop or the loader, which transformers.trainer searches": """
        num_train_epochs max_steps do_eval resume_from_checkpoint save_steps use_cache bf16
        data_seed remove_unused_columns train_sampling_strategy group_by_length num_generations_eval
        average_tokens_across_devices dataloader_drop_last dataloader_num_workers dispatch_batches
        dataloader_prefetch_factor dataloader_persistent_workers dataloader_in_order split_batches
        cast_lm_head_to_fp32
    """,
    "GKD inherits it from SFTConfig, and prepares its rows itself": """
        dataset_text_field packing packing_strategy padding_free eval_packing completion_only_loss
        assistant_only_loss loss_type shuffle_dataset pad_to_multiple_of teacher_model_name_or_path
        teacher_model_init_kwargs
    """,
}
