"""Requests: scheduling, cache management, sampling, speculative decoding and output processing."""
