"""The measurements of `llmrun bench`: the engine's throughput and the machine's roofline."""
