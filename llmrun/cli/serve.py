"""`llmrun serve`."""

import os
from dataclasses import asdict
from typing import Annotated

from llmrun.cli.options import Draft, ModelOptions, make_option
from llmrun.cli.progress import show_progress
from llmrun.core.backend_config import require_integer
from llmrun.core.errors import Error
from llmrun.server.access import AccessPolicy, create_listener


def serve(
    model_options: ModelOptions,
    host: Annotated[str, make_option("--host", metavar="ADDRESS",
        help="Default: 127.0.0.1. Other addresses need --api-key or --no-auth.")] = "127.0.0.1",
    port: Annotated[int, make_option("--port", metavar="N",
        help="Default: 8080. With 0, any free port.")] = 8080,
    api_key: Annotated[str | None, make_option("--api-key", metavar="KEY",
        help="Clients must send it as a bearer token. Default: $LLMRUN_API_KEY.")] = None,
    no_auth: Annotated[bool, make_option("--no-auth",
        help="Allow a non-loopback --host without an API key.")] = False,
    allow_host: Annotated[list[str] | None, make_option("--allow-host", metavar="NAME",
        help="Another name to accept in the Host header. May be repeated.")] = None,
    allow_origin: Annotated[list[str] | None, make_option("--allow-origin", metavar="URL",
        help="An origin whose web pages may call the server. May be repeated.")] = None,
    max_streams: Annotated[int | None, make_option("--max-streams", metavar="N",
        help="Sequences generated concurrently; more are queued. Default: 18.")] = None,
    served_model_name: Annotated[list[str] | None, make_option("--served-model-name",
        metavar="NAME",
        help="Another name that a request's `model` may use. May be repeated.")] = None,
    draft: Draft = None,
) -> None:  # fmt: skip
    """Serve a model through OpenAI's HTTP API.

    Example: `llmrun serve --port 8080`, and give a client the base URL http://127.0.0.1:8080/v1.
    """
    require_integer("port", port, 0, 65535)
    served_names = served_model_name or []
    if not all(name.strip() for name in served_names):
        raise Error("--served-model-name must not be empty")
    if api_key is None:
        api_key = os.environ.get("LLMRUN_API_KEY") or None
    policy = AccessPolicy(
        host, api_key=api_key, no_auth=no_auth,
        allow_hosts=allow_host or (), allow_origins=allow_origin or (),
    )  # fmt: skip
    # Listen first, so that a port in use is reported before the model is loaded.
    with create_listener(policy.address, port) as listener:
        from llmrun.api import DEFAULT_STREAMS, load

        is_loading = True
        with show_progress() as report_progress:

            def report_load_progress(stage: str, done: int, total: int) -> None:
                if is_loading:  # prefill progress bars would be drawn over the access log
                    report_progress(stage, done, total)

            model = load(
                **asdict(model_options),
                draft=draft,
                max_streams=DEFAULT_STREAMS if max_streams is None else max_streams,
                progress=report_load_progress,
            )
            is_loading = False
        with model:
            from llmrun.server.model_registry import ModelRegistry
            from llmrun.server.runner import run_server

            registry = ModelRegistry(model, served_names, unlisted_names=[model_options.model])
            run_server(model, registry, listener, policy)
