"""The checks of `llmrun verify`: bitwise parity, data races, and accuracy against the reference."""
