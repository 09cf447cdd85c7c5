"""Text-preserving rewrites of a chat, for templates that reject or omit part of the original."""

from llmrun.tokenizer.rewrites import calls, reasoning, tools, turns
from llmrun.tokenizer.rewrites.base import Rewrite

# In order of application. Where either of two rewrites would suffice, the later one is used.
REWRITES: tuple[Rewrite, ...] = (
    reasoning.escape_think_tags,
    calls.inline_names,
    calls.convert_unmatched_results,
    calls.convert_calls_to_text,
    turns.convert_system_to_user,
    turns.convert_later_system_to_user,
    turns.convert_developer_to_system,
    turns.merge_leading_system_messages,
    turns.merge_consecutive_turns,
    reasoning.inline_reasoning,
    calls.split_parallel_calls,
    calls.split_content_from_calls,
    turns.insert_empty_turns,
    turns.fill_empty_turns,
    reasoning.fill_missing_reasoning,
    calls.renumber_calls,
    calls.wrap_unparsed_arguments,
    tools.append_schemas_to_descriptions,
    tools.remove_schemas,
    tools.fill_optional_tool_fields,
)
