from tests.loader.families import Family

FAMILY = Family(
    fixtures=["gpt-oss", "gpt-oss-bf16"],
    llama_cpp_sources=["openai-moe"],
    rejected_config_keys=[
        ("gpt-oss", "quantization_config", {"quant_method": "awq"}, {"quant_method": "mxfp4"}),
        ("gpt-oss", "swiglu_alpha", 1.0, 1.702),
        ("gpt-oss", "swiglu_limit", 10.0, 7),
    ],
    config_keys_checked_against_shapes=["num_local_experts"],
    config_keys_without_effect=["output_router_logits", "router_aux_loss_coef"],
    rejected_gguf_keys=[
        ("gpt-oss", "expert_shared_feed_forward_length", 32, 0),
        ("gpt-oss", "rope.dimension_count", 8, 16),
        ("gpt-oss", "rope.freq_base_swa", 1e4, 15e4),
    ],
    applied_gguf_keys=[
        ("gpt-oss", "attention.sliding_window_pattern", 3),
        ("gpt-oss", "expert_used_count", 1),
        ("gpt-oss", "rope.scaling.yarn_truncate", True),
    ],
    gguf_keys_checked_against_shapes=["expert_count", "expert_feed_forward_length"],
)
