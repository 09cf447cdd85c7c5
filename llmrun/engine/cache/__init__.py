"""KV cache management: block allocation and prefix caching. The backend owns the blocks' data."""
