from tests.loader.families import Family

NAME = "glm4-moe-lite"

FAMILY = Family(
    fixtures=[NAME],
    llama_cpp_sources=["deepseek2"],
    rejected_config_keys=[
        (NAME, "attention_bias", True, False),
        (NAME, "head_dim", 64, 32),
        (NAME, "kv_lora_rank", 48, 64),
        (NAME, "mlp_layer_types", ["dense"], None),
        (NAME, "n_group", 2, 1),
        (NAME, "num_key_value_heads", 1, 2),
        (NAME, "q_lora_rank", None, 32),
        (NAME, "rope_interleave", False, True),
        (NAME, "scoring_func", "softmax", None),
        (NAME, "topk_group", 2, 1),
        (NAME, "topk_method", "greedy", None),
    ],
    config_keys_checked_against_shapes=[
        *("moe_intermediate_size", "n_routed_experts", "n_shared_experts", "qk_nope_head_dim"),
        *("qk_rope_head_dim", "v_head_dim"),
    ],
    config_keys_without_effect=["output_router_logits"],
    rejected_gguf_keys=[
        (NAME, "attention.head_count_kv", 2, 1),
        (NAME, "attention.key_length_mla", None, 64),
        (NAME, "attention.q_lora_rank", None, 32),
        (NAME, "attention.temperature_scale", 0.1, 0.0),
        (NAME, "attention.value_length", 96, 64),
        (NAME, "expert_gating_func", 3, 2),
        (NAME, "expert_group_count", 8, 1),
        (NAME, "rope.scaling.type", "yarn", "none"),
        (NAME, "rope.scaling.yarn_log_multiplier", 0.1, 0.0),
    ],
    applied_gguf_keys=[
        (NAME, "expert_gating_func", 1),
        (NAME, "expert_used_count", 3),
        (NAME, "expert_weights_norm", False),
        (NAME, "expert_weights_scale", 2.5),
    ],
    gguf_keys_checked_against_shapes=[
        *("attention.kv_lora_rank", "attention.value_length_mla", "expert_count"),
        *("expert_feed_forward_length", "expert_shared_count", "leading_dense_block_count"),
    ],
    gguf_keys_without_effect=["attention.temperature_length"],  # without temperature_scale
)
