import pytest

from llmrun.benchmark import roofline, sync

SHORT_RUN = ("--prefill", 16, "--decode", 4, "-r", 1)


@pytest.fixture(autouse=True)
def shorten_measurements(monkeypatch):
    monkeypatch.setattr(roofline, "_SUSTAINED_SECONDS", 0)
    monkeypatch.setattr(roofline, "_PROBE_SECONDS", 0)
    monkeypatch.setattr(sync, "_INCREMENT_COUNT", 10_000)


def test_every_combination_of_the_lists_has_a_result(run_cli, base_model):
    report = run_cli(
        "bench", base_model, "--json", "--threads", "1,3", "--backend", "sequential",
        "--backend", "threaded", "--prefill", 0, "--decode", 4, "--depth", "0,30",
        "--streams", "1,2", "-r", 2,
    ).json()  # fmt: skip
    keys = "backend", "threads", "depth", "streams"
    executors = ("sequential", 1), ("threaded", 1), ("threaded", 3)
    expected = [(*e, depth, count) for e in executors for depth in (0, 30) for count in (1, 2)]
    assert [tuple(result[key] for key in keys) for result in report["results"]] == expected
    for result in report["results"]:
        assert (result["test"], result["tokens"], len(result["samples"])) == ("decode", 4, 2)
        assert result["tokens_per_s"] == pytest.approx(sum(result["samples"]) / 2)
        assert result["gb_per_s"] > 0 and result["bandwidth_share"] > 0
    assert report["machine"]["default_threads_reason"]
    assert report["memory"]["peak_bytes"] > report["memory"]["weight_bytes"] > 0


def test_json_keys(run_cli, base_model):
    report = run_cli("bench", base_model, *SHORT_RUN, "--profile", "--json").json()
    objects = report, report["machine"], report["memory"], report["results"][0]
    assert [" ".join(each) for each in (*objects, report["results"][0]["profile"][0])] == [
        "machine model compile_seconds load_seconds memory rank_memory results",
        "cpu system isas default_threads default_threads_reason memory_bytes versions",
        "peak_bytes weight_bytes kv_bytes bound_bytes",
        "test tokens depth streams backend threads isa tokens_per_s deviation samples gb_per_s "
        "bandwidth_gb_per_s bandwidth_share gmacs_per_s peak_gmacs_per_s peak_share profile ranks",
        "name seconds_per_token time_share limit_share",
    ]


def test_table_shows_roofline_speedup_profile_and_memory(run_cli, chat_model):
    code, out, _ = run_cli("bench", chat_model, *SHORT_RUN, "--threads", "1,2", "--profile")
    assert code == 0
    for text in ("chatty [b] é", "Default threads", "of peak", "of bandwidth", "1.00x █",
                  "outside the backend", "compiling", "Peak memory"):  # fmt: skip
        assert text in out


def test_default_lengths_fit_a_short_context(run_cli, base_model):
    results = run_cli("bench", base_model, "--context", 40, "-r", 1, "--json").json()["results"]
    assert [(result["test"], result["tokens"]) for result in results] == [
        ("prefill", 38), ("decode", 38),
    ]  # fmt: skip


def test_random_weights_need_no_tokenizer(run_cli, base_model):
    arguments = base_model / "config.json", "--random-weights", "--isa", "portable", "--json"
    assert {each["isa"] for each in run_cli("bench", *arguments, *SHORT_RUN).json()["results"]} == {
        "portable"
    }


def test_sync_needs_no_model(run_cli):
    costs = run_cli("bench", "--sync", "--threads", "1,2", "-r", 1, "--json").json()["sync"]
    assert [cost["threads"] for cost in costs] == [1] * 5 + [2] * 5
    assert all(cost["nanoseconds"] > 0 for cost in costs)
    assert "falsely shared" in run_cli("bench", "--sync", "-r", 1).stdout


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (("--threads", "1,x"), 2, "1,x"),
        (("--threads", "0"), 1, "--threads must be"),
        (("--backend", "threaded,fast"), 1, "'fast'"),
        (("--streams", 100_000), 1, "streams must be"),
        (("--prefill", 0, "--decode", 0), 1, "nothing to time"),
        (("--prefill", 100, "--context", 50), 1, "100 positions, but the context holds 50"),
        (("--kv-memory", "1kB"), 1, "the budget is 1.0 kB"),
        (("-r", 0), 1, "--repeats must be"),
    ],
)
def test_invalid_option_is_rejected(run_cli, base_model, arguments, code, cause):
    result = run_cli("bench", base_model, *arguments)
    assert (result.exit_code, result.stdout) == (code, "")
    assert cause in result.stderr
