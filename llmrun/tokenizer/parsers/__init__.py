"""Parsers that split generated text into reasoning, content and tool calls."""
