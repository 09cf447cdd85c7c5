import numpy as np
import pytest

from tests.server.clients import COMPLETIONS, FIM_TOKENS

TEXT = "The river runs past the old mill"
EOS_TOKEN_ID = 2  # of the scripted model


def test_prompt_may_be_text_token_ids_or_a_list_of_either(real_server, model):
    texts, options = [TEXT, "One, two,"], {"max_tokens": 5, "seed": 3, "temperature": 1.5}
    ids = [model.tokenizer.encode(text) for text in texts]
    expected = [
        model.generate(prompt_ids, choice=index, **options).text
        for prompt_ids in ids
        for index in (0, 1)
    ]
    for prompt, count in [(texts, 4), (ids, 4), (TEXT, 2), (ids[0], 2)]:
        choices = real_server.create_completion(prompt, n=2, **options).choices
        assert [(c.index, c.text) for c in choices] == list(enumerate(expected[:count]))


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_even_when_it_is_cached(real_server, model, max_tokens):
    ids = model.tokenizer.encode(TEXT)
    logits = model.logits(ids).astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    real_server.create_completion(TEXT, max_tokens=1)

    body = {"prompt": TEXT, "echo": True, "logprobs": 3, "max_tokens": max_tokens, "temperature": 0}
    (choice,) = real_server.fetch_response(COMPLETIONS, body).json["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"].startswith(TEXT)
    assert {len(column) for column in logprobs.values()} == {len(ids) + max_tokens}
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    for index, token in enumerate(ids[1:], start=1):
        assert logprobs["token_logprobs"][index] == pytest.approx(
            expected[index - 1, token], abs=1e-4
        )
        top = logprobs["top_logprobs"][index]
        assert top[logprobs["tokens"][index]] == logprobs["token_logprobs"][index]
        assert max(top.values()) == pytest.approx(expected[index - 1].max(), abs=1e-4)
    for name, offset in list(zip(logprobs["tokens"], logprobs["text_offset"]))[2 : len(ids)]:
        assert TEXT.startswith(name, offset)


def test_scoring_request_lists_an_eos_token(scripted_server):
    ids = scripted_server.fetch_response("/tokenize", {"prompt": TEXT}).json["tokens"]
    body = {
        "prompt": ids,
        "echo": True,
        "logprobs": 1,
        "max_tokens": 1,
        **scripted_server.force_output(),
    }
    (choice,) = scripted_server.fetch_response(COMPLETIONS, body).json["choices"]
    assert (choice["text"], choice["finish_reason"]) == (TEXT, "stop")
    assert choice["logprobs"]["tokens"][len(ids) :] == ["</s>"]


def test_stream_matches_response_when_characters_span_tokens(scripted_server):
    body = {"prompt": "né", "logprobs": 2, "max_tokens": 60, "seed": 5, "top_p": 1}
    (choice,) = scripted_server.create_completion(**body, extra_body={"ignore_eos": True}).choices
    assert any(name.startswith("bytes:\\x") for name in choice.logprobs.tokens)
    assert choice.logprobs.text_offset[0] == len("né")

    stream = scripted_server.create_completion(**body, stream=True, extra_body={"ignore_eos": True})
    chunks = [chunk.choices[0] for chunk in stream]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [chunk.finish_reason for chunk in chunks] == [None] * 59 + ["length"]
    for column, values in choice.logprobs:
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, column)] == values


def test_tokenize_and_detokenize_round_trip(real_server, model):
    text = "naïve <|im_end|> </s> 🦉"
    response = real_server.fetch_response("/tokenize", {"prompt": text, "parse_special": False})
    token_ids = response.json["tokens"]
    assert token_ids == model.tokenizer.encode(text)
    assert (response.json["count"], response.json["max_model_len"]) == (len(token_ids), 1024)
    assert real_server.fetch_response("/detokenize", {"tokens": token_ids}).json["prompt"] == text


@pytest.mark.parametrize("fields", [{}, {"parse_special": True}, {"parse_special": False}])
def test_control_tokens_in_a_prompt_are_parsed_as_in_tokenize(scripted_server, fields):
    text = "a</s>b</s>"
    token_ids = scripted_server.fetch_response("/tokenize", {"content": text, **fields}).json[
        "tokens"
    ]
    assert token_ids.count(EOS_TOKEN_ID) == (2 if fields.get("parse_special", True) else 0)
    body = {"echo": True, "logprobs": 0, "max_tokens": 0, **fields}
    from_text, from_ids = (
        scripted_server.fetch_response(COMPLETIONS, {**body, "prompt": prompt}).json["choices"][0]
        for prompt in (text, token_ids)
    )
    assert from_text["logprobs"] == from_ids["logprobs"]


def test_large_stream_chunks_match_the_response(scripted_server):
    """Chunks of this size are serialized on a worker thread."""
    options = {"echo": True, "logprobs": 20, "max_tokens": 0}
    (choice,) = scripted_server.fetch_response(COMPLETIONS, {"prompt": TEXT * 9, **options}).json[
        "choices"
    ]
    first, _ = scripted_server.create_completion(TEXT * 9, stream=True, **options)
    assert first.choices[0].logprobs.model_dump() == choice["logprobs"]


def test_fill_in_the_middle_prompt_has_one_token_for_each_marker(scripted_server):
    prompt = "{}a{}b{}".format(*FIM_TOKENS)
    body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = scripted_server.fetch_response(COMPLETIONS, body).json["choices"]
    _bos, *tokens = choice["logprobs"]["tokens"]
    assert "".join(tokens).replace(" ", "") == prompt
    assert [token for token in tokens if token.startswith("<")] == FIM_TOKENS
