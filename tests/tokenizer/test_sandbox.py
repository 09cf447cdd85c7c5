import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmrun.core.errors import Error
from llmrun.tokenizer import sandbox

ENDLESS_LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def render(source, **variables):
    return sandbox.render(sandbox.Template(source, [], [], {}), variables)


def wait_until(predicate):
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("\n{% if %}", "line 2"),
        ("{{ raise_exception('no <|user|> here') }}", r"no <\|user\|> here"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.sys }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'x'.ljust(10 ** 11) }}", "MB"),
        ("{{ 'x' * 10 ** 6 }}", "limit"),
        (ENDLESS_LOOP, "more than 1.5 s"),
        ("{{ 9 ** (9 ** 9) }}", "more than 1.5 s"),
        ("\udcff", "Unicode"),
        (7, "not text"),
    ],
)
def test_a_broken_template_fails_only_its_own_request(
    bpe_tokenizer, replace_template, source, cause
):
    tokenizer = replace_template(bpe_tokenizer, source)
    messages = [{"role": "user", "content": "hi"}]
    with ThreadPoolExecutor(1) as pool, pytest.raises(Error, match=cause):
        pool.submit(tokenizer.encode_chat, messages).result()
    assert tokenizer.encode("the cat") == bpe_tokenizer.encode("the cat")
    assert "hi" in bpe_tokenizer.decode(bpe_tokenizer.encode_chat(messages))


def test_keyboard_interrupt_leaves_no_stale_response():
    main_thread_id = threading.main_thread().ident
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, signal.pthread_kill, (main_thread_id, signal.SIGINT)).start()
        render(ENDLESS_LOOP)
    signal.signal(signal.SIGINT, previous_handler)
    assert render("next") == "next"


@pytest.mark.parametrize(("text_length", "worker_count"), [(1, 3), (1_200_000, 2)])
def test_a_short_render_completes_while_others_hang(monkeypatch, text_length, worker_count):
    worker_pool = sandbox._WorkerPool()
    monkeypatch.setattr(sandbox, "_pool", worker_pool)
    monkeypatch.setattr(sandbox, "CPU_TIMEOUT_SECONDS", 60)
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(render, ENDLESS_LOOP, text="a" * text_length) for _ in range(3)]
        try:
            wait_until(lambda: len(worker_pool._busy_workers) == worker_count)
            assert render("short") == "short"
            assert len(worker_pool._busy_workers) == worker_count
            assert not any(future.done() for future in futures)
        finally:
            wait_until(lambda: worker_pool._stop_workers() or all(f.done() for f in futures))
    assert all(isinstance(future.exception(), Error) for future in futures)


def test_concurrent_renders_receive_their_own_responses():
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda number: render("{{ number }}", number=number), range(200)))
    assert texts == list(map(str, range(200)))
