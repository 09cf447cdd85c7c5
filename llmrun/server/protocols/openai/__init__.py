"""OpenAI's Chat Completions and Completions APIs, and vLLM's tokenizer endpoints."""
