"""Test clients (the official one, and raw HTTP), and the scripted model's template and tokens."""

import json
import time
import warnings
from contextlib import closing

import openai
import psutil
from openai.lib.streaming.chat import ChatCompletionStreamState

API_KEY, ORIGIN = "open sesame", "http://localhost:3000"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "Name three rivers."}]

TEMPLATE = """\
{%- if reasoning_effort %}Effort: {{ reasoning_effort }}
{% endif %}
{%- if tools %}Call with <tool_call>: {{ tools | tojson }}
{% endif %}
{%- for message in messages %}{{ message.role }}: {{ message.content }}
{%- for call in message.tool_calls or [] %} {{ call.function | tojson }}{% endfor %}

{% endfor %}
{%- if add_generation_prompt %}assistant:
{%- if enable_thinking is false %} <think></think>{% elif open_reasoning %} <think>{% endif %}
{%- endif %}"""

FIM_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
CONTROL_TOKENS = ["[TOOL_CALLS]", *FIM_TOKENS]
SCRIPT_TOKENS = [
    "<think>", "</think>", "<tool_call>", "</tool_call>", "Let me see.", "Here you go.", "<tool_",
    "call>", '{"name": "weather", ', '"arguments": {"city": "Köln"}}',
    '"parameters": {"city": "Oslo"}}', '<tool_call>{"name": "clock", "arguments": {}}</tool_call>',
    '[{"name": "clock", "arguments": {}}]', "42", *CONTROL_TOKENS,
    "Goodbye.",  # a second EOS token
]  # fmt: skip


def make_tool(name, /, strict=None, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    parameters = {**schema, "additionalProperties": False}
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, "strict": strict},
    }


def wait_until(predicate, timeout_seconds=10):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Client:
    def __init__(self, server, key):
        self.server, self._key = server, key
        # Strict validation checks every response against the client's types.
        self.openai = openai.OpenAI(
            base_url=f"{server.url}/v1",
            api_key=key,
            max_retries=0,
            _strict_response_validation=True,
        )

    def create_chat(self, messages=MESSAGES, **options):
        return self.openai.chat.completions.create(model="any", messages=messages, **options)

    def stream_chat(self, messages=MESSAGES, **options):
        """Return the chunks as accumulated by the official client."""
        state = ChatCompletionStreamState()
        for chunk in self.create_chat(messages, stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def create_completion(self, prompt, **options):
        # The client marks this endpoint as deprecated. Its chunk type also does not allow the
        # null `finish_reason` of every chunk but the last.
        strict = {"_strict_response_validation": not options.get("stream")}
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            completions = self.openai.with_options(_extra_kwargs=strict).completions
            return completions.create(model="any", prompt=prompt, **options)

    def send_request(self, path, body=None, headers=None, method=None):
        """Return the open connection, without reading the response."""
        connection = self.server.open_connection()
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self._key}", **(headers or {})}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def fetch_response(self, *request, **kwargs):
        with closing(self.send_request(*request, **kwargs)) as connection:
            response = connection.getresponse()
            response.data = response.read()
            if "json" in response.getheader("content-type", ""):
                response.json = json.loads(response.data)
            return response

    def force_output(self, *token_texts):
        """Return options that make the scripted model generate `token_texts` and then EOS."""
        body = {"add_special_tokens": False, "parse_special": True}
        encoded = [
            self.fetch_response("/tokenize", {"prompt": p, **body}).json
            for p in (*token_texts, "</s>")
        ]
        bias = {result["tokens"][-1]: 100 - index / 10 for index, result in enumerate(encoded)}
        return {"logit_bias": bias, "temperature": 0, "presence_penalty": 2}

    def wait_for_choice_count(self, count, timeout_seconds=10):
        wait_until(lambda: self.fetch_response("/health").json["replies"] == count, timeout_seconds)

    def measure_cpu_seconds(self, seconds):
        process = psutil.Process(self.server.process.pid)
        before = sum(process.cpu_times()[:2])
        time.sleep(seconds)
        return sum(process.cpu_times()[:2]) - before
