"""Print transformers' decode rate in bfloat16, on random weights. Needs torch and transformers.

python scripts/gpu/time_transformers.py CONFIG TOKENS [DEVICE]
"""

import sys
import time
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM

REPEAT_COUNT = 3


def measure_decode_rate(model, token_count):
    prompt, start_time = (
        torch.ones((1, 1), dtype=torch.long, device=model.device),
        time.perf_counter(),
    )
    ids = model.generate(
        prompt, min_new_tokens=token_count, max_new_tokens=token_count, do_sample=False
    )
    return len(ids[0, 1:].tolist()) / (
        time.perf_counter() - start_time
    )  # tolist waits for the device


def main(config, token_count, device="cuda"):
    with torch.device(device):
        model_config = AutoConfig.from_pretrained(config)
        model = AutoModelForCausalLM.from_config(model_config, dtype=torch.bfloat16).eval()
    _warm_up, *rates = (
        measure_decode_rate(model, int(token_count)) for _ in range(1 + REPEAT_COUNT)
    )
    print(median(rates))


if __name__ == "__main__":
    main(*sys.argv[1:])
