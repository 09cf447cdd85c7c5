from tests.loader.families import Family

LAYER_TYPES = ["mamba", "attention", "moe"]

FAMILY = Family(
    fixtures=["nemotron-h", "nemotron3", "nemotron3-latent"],
    llama_cpp_sources=["nemotron-h", "nemotron-h-moe"],
    rejected_config_keys=[
        ("nemotron-h", "attention_bias", True, False),
        ("nemotron-h", "hybrid_override_pattern", "*-X", "*-M"),
        ("nemotron-h", "mamba_dt_limit", [0, 5], [0, 1e20]),
        ("nemotron-h", "mamba_hidden_act", "gelu", "silu"),
        ("nemotron-h", "mlp_bias", True, False),
        ("nemotron-h", "mlp_hidden_act", "silu", "relu2"),
        ("nemotron-h", "n_groups", 3, 2),
        ("nemotron-h", "sliding_window", 8, None),
        ("nemotron-h", "time_step_limit", [0.001, float("inf")], [0, {"__float__": "Infinity"}]),
        ("nemotron-h", "use_bias", True, False),
        ("nemotron3", "n_group", 2, 1),
        ("nemotron3", "quantization_config", {"quant_method": "modelopt"}, None),
        ("nemotron3", "topk_group", 2, 1),
        ("nemotron3-latent", "layers_block_type", ["mamba", "conv", "moe"], LAYER_TYPES),
    ],
    config_keys_checked_against_shapes=[
        *("mamba_head_dim", "mamba_num_heads", "moe_intermediate_size", "moe_latent_size"),
        *("moe_shared_expert_intermediate_size", "n_routed_experts", "ssm_state_size"),
        "use_conv_bias",
    ],
    config_keys_without_effect=[
        # Initialization and training
        *("hidden_dropout", "output_router_logits", "rescale_prenorm_residual", "time_step_max"),
        # Execution
        *("chunk_size", "mamba_ssm_cache_dtype", "moe_shared_expert_overlap", "num_logits_to_keep"),
        *("residual_in_fp32", "use_mamba_kernels"),
        # The multi-token-prediction head
        *("mtp_layers_block_type", "num_nextn_predict_layers"),
        # transformers does not read these
        *("expand", "mamba_proj_bias", "n_shared_experts"),
    ],
    rejected_gguf_keys=[
        ("nemotron-h", "attention.sliding_window", 8, 0),
        ("nemotron-h", "feed_forward_length", [0, 96], [0, 96, 0]),
        ("nemotron-h", "ssm.inner_size", 191, 192),
        ("nemotron3", "expert_gating_func", 1, 2),
        ("nemotron3", "expert_group_count", 2, 1),
        ("nemotron3", "expert_used_count", [0, 2, 0, 1], 2),
        ("nemotron3-latent", "nextn_predict_layers", 2, 0),
    ],
    applied_gguf_keys=[
        ("nemotron3", "expert_weights_norm", False),
        ("nemotron3", "expert_weights_scale", 1.0),
    ],
    gguf_keys_checked_against_shapes=[
        *("expert_feed_forward_length", "expert_shared_feed_forward_length", "moe_latent_size"),
        *("ssm.conv_kernel", "ssm.group_count", "ssm.state_size", "ssm.time_step_rank"),
    ],
    # The epsilon applies only if `attention.layer_norm_rms_epsilon` is missing.
    gguf_keys_without_effect=["attention.layer_norm_epsilon", "expert_shared_count"],
)
