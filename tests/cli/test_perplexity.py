import pytest

TEXT = "".join(f"Line {n} of a naïve text.\n" for n in range(20))


def test_bom_and_crlf_do_not_change_result(run_cli, base_model, tmp_path):
    path = tmp_path / "my text é.txt"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    arguments = "perplexity", base_model, "--window", 64, "--max-tokens", 200, "--json"
    report = run_cli(*arguments, "-f", path).json()
    assert report == run_cli(*arguments, "-f", "-", stdin=TEXT.encode()).json()
    assert (report["tokens"], report["window"], report["stride"]) == (3 * 31, 64, 64)
    assert list(report) == ["perplexity", "standard_error", "tokens", "window", "stride", "windows"]


def test_against_adds_kl_and_agreement(run_cli, base_model):
    arguments = "perplexity", base_model, "-f", "-", "--window", 64, "--against", base_model
    report = run_cli(*arguments, "--json", stdin=TEXT.encode()).json()
    assert list(report)[-3:] == ["against_perplexity", "kl", "top1"]
    assert 0 < report["kl"] < 0.01 and 0.8 < report["top1"] <= 1
    out = run_cli(*arguments, stdin=TEXT.encode()).stdout
    assert f"{report['perplexity']:.4f}" in out and f"KL {report['kl']:.5f}" in out


@pytest.mark.parametrize(
    ("arguments", "text", "cause"),
    [
        (("--window", 64), "Too short.", "too few tokens for one window of 64"),
        (("--window", 64), "", "too few tokens"),
        (("--window", 64, "--max-tokens", 10), TEXT, "only 10"),
        (("--window", 2), TEXT, "--window must be"),
        (("--window", 64, "--context", 32), TEXT, "longer than the context of 32"),
        (("--window", 64, "--against", "./absent"), TEXT, "absent: no such file"),
    ],
)
def test_invalid_input_reports_cause(run_cli, base_model, arguments, text, cause):
    code, out, err = run_cli("perplexity", base_model, "-f", "-", *arguments, stdin=text.encode())
    assert (code, out) == (1, "")
    assert cause in err


def test_baseline_with_different_vocabulary_is_rejected(run_cli, base_model, samples):
    arguments = "-f", "-", "--window", 64, "--against", samples / "stories260K.bin"
    code, _, err = run_cli("perplexity", base_model, *arguments, stdin=TEXT.encode())
    assert code == 1 and "has 512 tokens" in err
