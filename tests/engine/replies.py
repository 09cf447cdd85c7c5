"""The reference for a reply: its request, unbatched, uncached and without speculation."""

from tests import tiny


def get_comparable_fields(reply):
    return reply.tokens, reply.logits_digest, reply.finish_reason, reply.logprobs


def generate_unbatched(prompt, graph=None, **options):
    with tiny.create_model(graph) as model:
        return model.generate(prompt, **options | {"speculate": False})
