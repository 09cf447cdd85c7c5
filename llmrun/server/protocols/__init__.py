"""One package for each HTTP API. It converts requests, events and errors, and nothing else."""
