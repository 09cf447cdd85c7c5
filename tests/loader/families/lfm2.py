from tests.loader.families import Family

FAMILY = Family(
    fixtures=["lfm2", "lfm2-moe"],
    llama_cpp_sources=["lfm2", "lfm2moe"],
    rejected_config_keys=[
        ("lfm2", "conv_bias", True, False),
        ("lfm2", "layer_types", ["conv", "sliding_attention"], ["conv", "full_attention"]),
        ("lfm2-moe", "num_experts_per_tok", 5, 4),
    ],
    config_keys_checked_against_shapes=[
        *("conv_L_cache", "moe_intermediate_size", "num_dense_layers", "num_experts"),
        "use_expert_bias",
    ],
    config_keys_without_effect=["output_router_logits"],
    rejected_gguf_keys=[
        ("lfm2", "attention.head_count_kv", [0, 1, 0], [0, 1]),
        ("lfm2", "attention.sliding_window", 8, 0),
        ("lfm2", "decision.block_count", 1, 0),
        ("lfm2-moe", "expert_gating_func", 1, 2),
        ("lfm2-moe", "expert_weights_norm", False, True),
        ("lfm2-moe", "expert_weights_scale", 2.0, 1.0),
        ("lfm2-moe", "leading_dense_block_count", 4, 1),
    ],
    applied_gguf_keys=[("lfm2-moe", "expert_used_count", 3)],
    gguf_keys_checked_against_shapes=["expert_feed_forward_length", "shortconv.l_cache"],
    gguf_keys_without_effect=["attention.layer_norm_epsilon"],  # of a decision head
)
