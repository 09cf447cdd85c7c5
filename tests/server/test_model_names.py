import pytest

from tests.server.clients import CHAT, COMPLETIONS, MESSAGES

BODIES_BY_PATH = {
    CHAT: {"messages": MESSAGES, "max_tokens": 0},
    COMPLETIONS: {"prompt": "a", "max_tokens": 0, "stream": True},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}


def test_model_list_has_the_served_names(scripted_server):
    cards = list(scripted_server.openai.models.list())
    assert [card.id for card in cards] == ["scripted", "gpt-4o", "team/alias"]
    assert [scripted_server.openai.models.retrieve(card.id) for card in cards] == cards


def test_response_reports_the_resolved_name(scripted_server, scripted_model_directory):
    default_names = ["scripted", "any", "", None, str(scripted_model_directory)]
    expected_names = dict.fromkeys(default_names, "scripted")
    expected_names |= {"gpt-4o": "gpt-4o", "Team/Alias": "team/alias"}
    for name, expected in expected_names.items():
        response = scripted_server.fetch_response(CHAT, {**BODIES_BY_PATH[CHAT], "model": name})
        assert response.json["model"] == expected


@pytest.mark.parametrize("name", ["Qwen/Qwen3-0.6B", "gpt-5", "scripted:Q4_0", "other.gguf"])
def test_another_model_gets_model_not_found_on_every_route(scripted_server, name):
    requests = [(path, {**body, "model": name}) for path, body in BODIES_BY_PATH.items()]
    for request in [*requests, (f"/v1/models/{name}",)]:
        response = scripted_server.fetch_response(*request)
        error = response.json["error"]
        assert (response.status, error["code"], error["param"]) == (404, "model_not_found", "model")
        assert "'scripted'" in error["message"] and "--served-model-name" in error["message"]
