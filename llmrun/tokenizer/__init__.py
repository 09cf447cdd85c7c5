"""Tokenizers, chat templates, grammars, detokenization and output parsing."""
