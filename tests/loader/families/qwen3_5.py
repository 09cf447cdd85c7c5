from tests.loader.families import Family

FAMILY = Family(
    fixtures=["qwen3.5", "qwen3.5-moe"],
    llama_cpp_sources=["qwen35", "qwen35moe"],
    rejected_config_keys=[
        ("qwen3.5", "attention_bias", True, False),
        ("qwen3.5", "attn_output_gate", False, True),
        ("qwen3.5", "hidden_act", "gelu", "silu"),
        (
            "qwen3.5",
            "layer_types",
            ["sliding_attention"] * 2,
            ["linear_attention", "full_attention"],
        ),
        ("qwen3.5", "linear_num_value_heads", 5, 6),
        ("qwen3.5", "mtp_num_hidden_layers", 2, 0),
        ("qwen3.5", "mtp_use_dedicated_embeddings", True, False),
        ("qwen3.5", "output_gate_type", "sigmoid", "swish"),
        ("qwen3.5", "quantization_config", {"quant_method": "fp8"}, None),
        ("qwen3.5-moe", "mlp_only_layers", [0], []),
        ("qwen3.5-moe", "norm_topk_prob", False, True),
    ],
    config_keys_checked_against_shapes=[
        *("linear_conv_kernel_dim", "linear_key_head_dim", "linear_num_key_heads"),
        *("linear_value_head_dim", "moe_intermediate_size", "num_experts"),
        "shared_expert_intermediate_size",
    ],
    config_keys_without_effect=["output_router_logits", "router_aux_loss_coef"],
    rejected_gguf_keys=[
        ("qwen3.5", "attention.recurrent_layers", [True, False], [True, False, False]),
        ("qwen3.5", "expert_count", 4, 0),
        ("qwen3.5", "nextn_predict_layers", 2, 1),
        ("qwen3.5", "ssm.inner_size", 191, 192),
        ("qwen3.5", "ssm.time_step_rank", 5, 6),
    ],
    applied_gguf_keys=[
        ("qwen3.5", "rope.dimension_count", 16),
        ("qwen3.5-moe", "expert_used_count", 1),
    ],
    gguf_keys_checked_against_shapes=[
        *("expert_feed_forward_length", "expert_shared_feed_forward_length"),
        *("full_attention_interval", "ssm.conv_kernel", "ssm.group_count", "ssm.state_size"),
    ],
    gguf_keys_without_effect=["rope.dimension_sections"],  # for images and video
    differing_gguf_tensors=[
        *("attn_qkv_gate.weight", "attn_qkv.weight", "attn_gate.weight"),
        *("ssm_beta_alpha.weight", "ssm_beta.weight", "ssm_alpha.weight"),
    ],
)
