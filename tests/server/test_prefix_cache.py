import pytest

from tests.server.clients import CHAT, COMPLETIONS


@pytest.fixture(params=[CHAT, COMPLETIONS])
def get_cached_fraction(request, scripted_server):
    """Sends a prompt that is unique to the test. Its last token is never read from the cache."""
    text = f"{request.node.name} " * 3
    prompt = {"messages": [{"role": "user", "content": text}]}
    body = {**(prompt if request.param == CHAT else {"prompt": text}), "max_tokens": 1}

    def send_prompt(**fields):
        usage = scripted_server.fetch_response(request.param, body | fields).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] / (usage["prompt_tokens"] - 1)

    return send_prompt


def test_cache_prompt_false_reuses_nothing(get_cached_fraction):
    get_cached_fraction()
    assert get_cached_fraction() == 1
    assert get_cached_fraction(cache_prompt=False) == 0
    assert get_cached_fraction(cache_prompt=True) == 1


def test_prefixes_are_shared_only_under_the_same_cache_salt(get_cached_fraction, request):
    first_salt, second_salt = f"{request.node.name} 1", f"{request.node.name} 2"
    assert get_cached_fraction(cache_salt=first_salt) == 0
    assert get_cached_fraction(cache_salt=first_salt) == 1
    assert get_cached_fraction() < 0.5  # other tests' prompts share only its first characters
    assert get_cached_fraction(cache_salt=second_salt) == 0
    assert get_cached_fraction(cache_salt=first_salt) == 1
