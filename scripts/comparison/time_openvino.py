"""Prints OpenVINO GenAI's tokens per second. compare.py runs it in OpenVINO's own Python."""

import json
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import openvino
import openvino_genai


def main(
    model_directory: str,
    phase: str,
    thread_count: int,
    token_count: int,
    depth: int,
    repeat_count: int,
) -> None:
    vocab_size = json.loads(Path(model_directory, "config.json").read_bytes())["vocab_size"]
    pipeline = openvino_genai.LLMPipeline(
        model_directory, "CPU", INFERENCE_NUM_THREADS=thread_count
    )
    prompt_length, output_length = (
        (token_count, 1) if phase == "prefill" else (depth + 1, token_count + 1)
    )
    config = openvino_genai.GenerationConfig(max_new_tokens=output_length, ignore_eos=True)

    def measure_rate() -> float:
        ids = openvino.Tensor(np.random.default_rng().integers(vocab_size, size=(1, prompt_length)))
        start_time = time.perf_counter()
        result = pipeline.generate(ids, config)
        seconds = time.perf_counter() - start_time
        assert len(result.tokens[0]) == output_length
        if phase == "prefill":
            return token_count / seconds
        return 1000 / result.perf_metrics.get_tpot().mean

    measure_rate()
    print(median(measure_rate() for _ in range(repeat_count)))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
