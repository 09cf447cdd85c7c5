from tests.loader.families import Family

FAMILY = Family(
    fixtures=["granite4", "granite4-moe", "granite4-h", "granite4-h-moe"],
    llama_cpp_sources=["granite", "granite-moe", "granite-hybrid"],
    rejected_config_keys=[
        ("granite4-h", "attention_bias", True, False),
        ("granite4-h", "hidden_act", "gelu", "silu"),
        ("granite4-h", "layer_types", ["mamba", "moe"], ["mamba", "attention"]),
        ("granite4-h", "mamba_d_head", 32, "auto"),
        ("granite4-h", "mamba_n_groups", 3, 2),
        ("granite4-h", "mamba_n_heads", 3, 4),
        ("granite4-h", "mamba_proj_bias", True, False),
        ("granite4-h", "position_embedding_type", "alibi", None),
        ("granite4-h", "residual_multiplier", 0, 1),
        ("granite4-h", "time_step_limit", [0.0, 100.0], [0.0, float("inf")]),
    ],
    config_keys_checked_against_shapes=[
        *("mamba_conv_bias", "mamba_d_conv", "mamba_d_state", "mamba_expand"),
        *("num_local_experts", "shared_intermediate_size"),
    ],
    config_keys_without_effect=["mamba_chunk_size", "output_router_logits", "router_aux_loss_coef"],
    rejected_gguf_keys=[
        ("granite4", "rope.dimension_count", 8, 16),
        ("granite4-h", "attention.sliding_window", 8, 0),
        ("granite4-h", "ssm.group_count", 3, 2),
        ("granite4-h", "ssm.inner_size", 63, 64),
    ],
    applied_gguf_keys=[
        ("granite4-h", "attention.scale", 0.5),
        ("granite4-h", "embedding_scale", 2.0),
        ("granite4-h", "logit_scale", 2.0),
        ("granite4-h", "residual_scale", 2.0),
        ("granite4-h", "rope.scaling.finetuned", True),
        ("granite4-h-moe", "expert_used_count", 3),
    ],
    gguf_keys_checked_against_shapes=[
        *("expert_shared_feed_forward_length", "ssm.conv_kernel", "ssm.state_size"),
        "ssm.time_step_rank",
    ],
    gguf_keys_without_effect=["deepstack_mapping"],  # for images
)
