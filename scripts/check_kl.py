"""Check that the mean KL divergence from transformers in float32 is within a limit.

    python scripts/check_kl.py wiki.test.txt [MODEL] [--weights FILE]

Requires torch and transformers. All positions of the text's first four windows are scored.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmrun
from llmrun.loader import DEFAULT_MODEL

WINDOW_COUNT, WINDOW_LENGTH, MAX_KL = 4, 512, 0.0042
TOKEN_COUNT = WINDOW_COUNT * WINDOW_LENGTH


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a directory or a hub name")
    parser.add_argument(
        "--weights", help="the model that llmrun loads, such as a GGUF; default: MODEL"
    )
    parser.add_argument("--limit", type=float, default=MAX_KL, help=f"default: {MAX_KL}")
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8-sig")
    ids = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    if len(ids) < TOKEN_COUNT:
        sys.exit(f"{args.text} has {len(ids)} tokens, but {TOKEN_COUNT} are needed")
    reference_model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    divergences = []
    with llmrun.load(args.weights or args.model) as model, torch.inference_mode():
        for window in torch.tensor(ids[:TOKEN_COUNT]).view(WINDOW_COUNT, WINDOW_LENGTH):
            expected = reference_model(window[None]).logits[0].double().log_softmax(-1)
            actual = torch.from_numpy(model.logits(window.tolist())).double().log_softmax(-1)
            divergences.append((expected.exp() * (expected - actual)).sum(-1))
    kl = torch.stack(divergences)
    print(f"mean KL {kl.mean():.5f}; over second halves {kl[:, WINDOW_LENGTH // 2 :].mean():.5f}")
    if not kl.mean() <= args.limit:
        sys.exit(f"the mean KL exceeds the limit of {args.limit}")


if __name__ == "__main__":
    main()
