"""`llmrun chat`."""

import typer

from llmrun.cli.options import Draft, ModelOptions, SamplingOptions, System, load_model
from llmrun.core.sampling_params import SamplingParams


def chat(
    model_options: ModelOptions,
    sampling_options: SamplingOptions,
    system: System = None,
    draft: Draft = None,
) -> None:
    """Chat with a model.

    `/help` lists the commands and keys. Ctrl-C interrupts a reply, and Ctrl-D exits.
    From a pipe, each line is a message.

    ```
    llmrun chat HuggingFaceTB/SmolLM2-360M-Instruct -y "Answer in one line."
    ```
    """
    options = sampling_options.to_kwargs() | {"system": system}
    SamplingParams.from_keywords(options)
    with load_model(model_options, draft=draft) as model:
        from llmrun.cli.chat.conversation import Conversation
        from llmrun.cli.chat.session import run_chat

        if not run_chat(Conversation(model, options)):
            raise typer.Exit(1)
