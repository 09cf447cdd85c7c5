from tests.loader.families import Family

FAMILY = Family(
    fixtures=["qwen3-moe"],
    llama_cpp_sources=["qwen3moe"],
    rejected_config_keys=[
        ("qwen3-moe", "hidden_act", "gelu", "silu"),
        ("qwen3-moe", "n_group", 2, 1),
        ("qwen3-moe", "num_experts_per_tok", 6, 5),
        ("qwen3-moe", "quantization_config", {"quant_method": "fp8"}, None),
    ],
    config_keys_checked_against_shapes=[
        *("decoder_sparse_step", "mlp_only_layers", "moe_intermediate_size", "num_experts"),
    ],
    config_keys_without_effect=["output_router_logits", "router_aux_loss_coef"],
    rejected_gguf_keys=[
        ("qwen3-moe", "expert_group_count", 2, 1),
        ("qwen3-moe", "expert_group_used_count", 2, 1),
        ("qwen3-moe", "expert_shared_feed_forward_length", 32, 0),
    ],
    applied_gguf_keys=[("qwen3-moe", "expert_used_count", 3)],
    gguf_keys_checked_against_shapes=["expert_count", "expert_feed_forward_length"],
)
