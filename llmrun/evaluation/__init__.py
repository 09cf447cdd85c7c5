"""Model quality metrics."""
