from tests.loader.families import Family

FAMILY = Family(
    fixtures=["gemma4", "gemma4-moe"],
    llama_cpp_sources=["gemma4", "gemma4-assistant"],
    rejected_config_keys=[
        ("gemma4", "attention_bias", True, False),
        ("gemma4", "hidden_activation", "gelu", "gelu_pytorch_tanh"),
        ("gemma4", "num_kv_shared_layers", 3, 2),
        ("gemma4", "partial_rotary_factor", 0.5, None),
        ("gemma4", "per_layer_config", {"1": {"head_dim": 32}}, None),
        ("gemma4", "per_layer_config", {i: {"rms_norm_eps": 1} for i in "13"}, None),
        ("gemma4", "rope_parameters", {"rope_theta": 5.0}, None),
        ("gemma4", "rope_scaling", {"rope_type": "linear", "factor": 2.0}, None),
        ("gemma4", "use_bidirectional_attention", "all", "vision"),
        ("gemma4", "vocab_size_per_layer_input", 100, 272),
    ],
    config_keys_checked_against_shapes=[
        *("attention_k_eq_v", "enable_moe_block", "hidden_size_per_layer_input"),
        *("moe_intermediate_size", "num_experts", "use_double_wide_mlp"),
    ],
    rejected_gguf_keys=[
        ("gemma4", "attention.head_count_kv", [1, 1, 2, 1], [1] * 4),
        ("gemma4", "attention.scale", 0.25, 1.0),
        ("gemma4", "attention.shared_kv_layers", 3, 2),
        ("gemma4", "attention.value_length", 16, 32),
        ("gemma4", "attention.value_length_swa", 32, 16),
        ("gemma4", "feed_forward_length", [32, 32, 32, 64], [32, 32, 64, 64]),
        ("gemma4", "rope.dimension_count_swa", 8, 16),
        ("gemma4", "rope.scaling.factor", 2.0, 1.0),
        ("gemma4", "rope.scaling.type", "yarn", "none"),
        ("gemma4-moe", "attention.sliding_window_pattern", [True, True], [True, False]),
    ],
    applied_gguf_keys=[
        ("gemma4", "attention.sliding_window", 8),
        ("gemma4", "final_logit_softcapping", 7.0),
        ("gemma4", "rope.freq_base", 500.0),
        ("gemma4", "rope.freq_base_swa", 500.0),
        ("gemma4-moe", "expert_used_count", 1),
    ],
    gguf_keys_checked_against_shapes=[
        *("attention.key_length_swa", "embedding_length_per_layer_input"),
        "expert_feed_forward_length",
    ],
    differing_gguf_tensors=[
        *("ffn_gate_up_exps.weight", "ffn_gate_exps.weight", "ffn_up_exps.weight"),
        *("attn_k.weight", "attn_v.weight", "attn_k_norm.weight"),  # of the shared KV layers
    ],
)
