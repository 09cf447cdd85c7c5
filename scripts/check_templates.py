"""Compare llmrun's chat prompts with transformers'. Requires transformers, but not torch.

    python scripts/check_templates.py LLAMA_CPP/models/templates DIRECTORY [DIRECTORY ...]

Each template is paired with the tokenizer in each Hugging Face DIRECTORY, to which the template's
tags are added as control tokens. Wherever transformers renders all of a chat, both libraries must
return the same ids, except for the differences that docs/templates.md lists.
"""

import argparse
import json
import re
import sys
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from chat_histories import History, generate_history
from transformers import PreTrainedTokenizerFast

from llmrun.core.errors import Error
from llmrun.core.vocabulary import AddedToken, TokenType, Vocabulary
from llmrun.loader.vocabularies import read_vocabulary_directory
from llmrun.tokenizer.tokenizer import Tokenizer

TAG = re.compile(r"<[|｜][\w▁:]+[|｜]>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>")
ROLE_TAGS = ["<|system|>", "<|user|>", "<|assistant|>"]  # often concatenated from the role

SYSTEM = {"role": "system", "content": "Answer briefly."}
QUESTION = {"role": "user", "content": " Is 1 < 23 & [a] \"naïve\"? 🦙\n\n\tx = {'b': 1} "}
ANSWER = {"role": "assistant", "content": "<think>\nHmm.\n</think>\n\nYes."}
CITY = {"type": "string", "description": "Such as <Zürich>"}
PARAMETERS = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Current forecast", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": '{"city": "Lausanne"}'}
CALLS = [{"type": "function", "id": "abcdefghi", "function": CALL}]
CALLER = {"role": "assistant", "content": None, "tool_calls": CALLS}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "name": "weather", "content": "Sunny"}
PREFIX = {"role": "assistant", "content": "Certainly, "}
TOOL_WORDS = ["Current forecast", "Such as"]
CHATS = {
    "one turn": (History([QUESTION]), {}),
    "system": (History([SYSTEM, QUESTION], [], ["briefly"]), {}),
    "three turns": (History([QUESTION, ANSWER, QUESTION], [], ["Yes."]), {}),
    "no thinking": (History([QUESTION]), {"enable_thinking": False}),
    "effort": (History([QUESTION]), {"reasoning_effort": "high"}),
    "tools": (History([SYSTEM, QUESTION], TOOLS, ["briefly", *TOOL_WORDS]), {}),
    "result": (History([QUESTION, CALLER, RESULT], TOOLS, ["Lausanne", "Sunny", *TOOL_WORDS]), {}),
    "continuation": (History([QUESTION, PREFIX]), {"continue_final_message": True}),
}


def add_control_tokens(vocabulary: Vocabulary, tags: list[str]) -> Vocabulary:
    added_tokens = [
        AddedToken(token_id, tag, control=True)
        for token_id, tag in enumerate(tags, vocabulary.size)
    ]
    return replace(
        vocabulary,
        tokens=[*vocabulary.tokens, *tags],
        token_types=[*vocabulary.token_types, *[TokenType.CONTROL] * len(tags)],
        added_tokens=(*vocabulary.added_tokens, *added_tokens),
    )


def convert_for_transformers(messages: list[dict]) -> list[dict]:
    """transformers expects string content and parsed arguments."""
    messages = deepcopy(messages)
    for message in messages:
        content = message["content"] or ""
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content)
        message["content"] = content
        for function in (call.get("function", {}) for call in message.get("tool_calls", ())):
            with suppress(KeyError, ValueError):
                if isinstance(arguments := json.loads(function["arguments"] or "{}"), dict):
                    function["arguments"] = arguments
    return messages


def map_developer_role(messages: list[dict]) -> list[dict]:
    return [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]


def sort_results(messages: list[dict]) -> list[dict]:
    call_ids = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    results = [message for message in messages if message.get("tool_call_id") in call_ids]
    ordered = iter(sorted(results, key=lambda message: call_ids.index(message["tool_call_id"])))
    return [next(ordered) if message in results else message for message in messages]


def compare_prompts(
    tokenizer: Tokenizer, reference: PreTrainedTokenizerFast, history: History, variables: dict
) -> str:
    """Return the outcome, in upper case if it is a failure."""
    tools = history.tools or None

    def render_reference(messages: list[dict]) -> str | None:
        with suppress(Exception):
            return reference.apply_chat_template(
                convert_for_transformers(messages),
                tools=tools,
                add_generation_prompt=not variables.get("continue_final_message"),
                tokenize=False,
                **variables,
            )
        return None

    def encode_reference(text: str) -> list[int]:
        ids = reference.encode(text, add_special_tokens=False)
        needs_bos = tokenizer.vocabulary.add_bos and ids[:1] != [reference.bos_token_id]
        return [reference.bos_token_id, *ids] if needs_bos else ids

    try:
        actual_ids = tokenizer.encode_chat(history.messages, tools=tools, **variables)
    except Error:
        return "ONLY LLMRUN REJECTS" if render_reference(history.messages) else "both reject"
    actual = tokenizer.decode(actual_ids)
    if any(word not in actual for word in history.required_words):
        return "LLMRUN OMITS TEXT"
    words = history.required_words + [word for word in history.reasoning_words if word in actual]

    mapped_messages = map_developer_role(history.messages)
    for messages, outcome in (
        (history.messages, "identical"),
        (sort_results(history.messages), "identical with results in call order"),
        (mapped_messages, "identical with developer as system"),
        (sort_results(mapped_messages), "identical with results in call order"),
    ):
        if (expected := render_reference(messages)) is None:
            return "only transformers rejects"
        if encode_reference(expected) == actual_ids:
            return outcome
        if any(word not in expected for word in words):
            return "transformers omits text"
    return "llmrun turns reasoning off" if "enable_thinking" in variables else "DIFFERENT"


def check_tokenizer(directory: Path, templates: dict[str, str], seed_count: int) -> Counter:
    vocabulary = read_vocabulary_directory(directory)
    tags = sorted({*ROLE_TAGS, *TAG.findall("\n".join(templates.values()))} - {*vocabulary.tokens})
    vocabulary = add_control_tokens(vocabulary, tags)
    # The generic class follows tokenizer.json; a model-specific class may rebuild parts of it.
    reference = PreTrainedTokenizerFast.from_pretrained(directory)
    reference.add_tokens(tags, special_tokens=True)
    chats = CHATS | {f"seed {seed}": (generate_history(seed), {}) for seed in range(seed_count)}
    outcomes = Counter()
    for name, source in {**vocabulary.templates, **templates}.items():
        reference.chat_template = source
        tokenizer = Tokenizer(replace(vocabulary, templates={"default": source}))
        for chat_name, (history, variables) in chats.items():
            outcome = compare_prompts(tokenizer, reference, history, variables)
            outcomes[outcome] += 1
            if outcome.isupper():
                print(f"{name}, {chat_name}: {outcome}")
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("templates", type=Path, help="a directory of .jinja files")
    parser.add_argument("directories", type=Path, nargs="+", help="each has a tokenizer.json")
    parser.add_argument("--seeds", type=int, default=40, help="generated histories per template")
    arguments = parser.parse_args()
    paths = sorted(arguments.templates.glob("*.jinja"))
    templates = {path.stem: path.read_text(encoding="utf-8") for path in paths}
    has_failed = not templates
    for directory in arguments.directories:
        outcomes = check_tokenizer(directory, templates, arguments.seeds)
        print(f"{directory}, {len(templates)} templates: {json.dumps(outcomes, indent=2)}")
        has_failed |= any(outcome.isupper() for outcome in outcomes)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
