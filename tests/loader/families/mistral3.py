from tests.loader.families import Family

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}

FAMILY = Family(
    fixtures=["ministral3", "mistral3-fp8"],
    llama_cpp_sources=["mistral3"],
    rejected_config_keys=[
        ("ministral3", "is_causal", False, True),
        ("ministral3", "layer_types", ["sliding_attention", "full_attention"], None),
        ("ministral3", "quantization_config", BLOCK_FP8, {"quant_method": "fp8"}),
    ],
    rejected_gguf_keys=[
        ("ministral3", "expert_count", 8, 0),
        ("ministral3", "realtime_delay_tokens", 6, None),
    ],
    applied_gguf_keys=[
        ("ministral3", "attention.temperature_scale", 0.5),
        ("ministral3", "rope.scaling.yarn_beta_fast", 0.2),
        ("ministral3", "rope.scaling.yarn_beta_slow", 0.1),
        ("ministral3", "rope.scaling.yarn_log_multiplier", 0.5),
    ],
)
