"""End-of-generation tokens identified by their text, for files that do not list their ids."""

from collections.abc import Sequence

from llmrun.core.vocabulary import TokenType

# The tokens on which llama.cpp stops. The last two lines separate fill-in-the-middle documents.
_END_TOKENS = frozenset({
    "</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>",
    "<|end|>", "<|im_end|>", "<|ifm|im_end|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "[e~[",
    "<EOT>", "_<EOT>", "[EOT]", "<end_of_turn>", "<end_of_utterance>", "<turn|>",
    "<|tool_response>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>",
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>",
    "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>", "<|plamo:file_separator|>",
})  # fmt: skip


def find_end_token_ids(tokens: Sequence[str], token_types: Sequence[int]) -> list[int]:
    token_ids = {text: token_id for token_id, text in enumerate(tokens) if text in _END_TOKENS}
    # In the Qwen and Gemma vocabularies "</s>" is an HTML tag.
    if "</s>" in token_ids and (
        token_types[token_ids["</s>"]] != TokenType.CONTROL or "<|tool_response>" in token_ids
    ):
        del token_ids["</s>"]
    # In the Harmony and Solar formats "<|end|>" separates the messages of one response.
    texts = token_ids.keys()
    if texts & {"<|call|>", "<|calls|>"} and texts & {"<|return|>", "<|flush|>"}:
        token_ids.pop("<|end|>", None)
    return list(token_ids.values())
