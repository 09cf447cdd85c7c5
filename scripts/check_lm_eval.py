"""Scores one lm-eval task through the server, and through transformers, and compares the two.

    python scripts/check_lm_eval.py [MODEL] --oracle PYTHON

PYTHON has `lm-eval[api]`, torch, transformers and accelerate. MODEL is a hub name or a directory.
The items below are model-written. They test agreement between two engines, not model quality.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

from serving import run_llmrun_server

from llmrun.loader import DEFAULT_MODEL

# The server's weights and activations are int8, and the oracle's float32. An off-by-one position or
# a missing token would cost several nats.
MEAN_TOLERANCE, MAX_TOLERANCE = 0.25, 1.0

# A question, the correct answer, and three distractors.
ITEMS = """\
What is the capital of France? | Paris | Lyon | Madrid | Rome
Which gas do plants take in to make sugar? | carbon dioxide | helium | neon | carbon monoxide
How many legs does a spider have? | eight | six | four | ten
What do bees make from nectar? | honey | silk | milk | vinegar
Which planet is closest to the Sun? | Mercury | Venus | Mars | Neptune
At what temperature does water freeze? | 0 °C | 10 °C | 50 °C | 100 °C
Which organ pumps blood? | the heart | the liver | the lungs | the stomach
What is seven times eight? | 56 | 54 | 64 | 48
Which ocean lies between Africa and Australia? | the Indian Ocean | the Arctic Ocean | the Atlantic Ocean | the Baltic Sea
What do you use to cut paper? | a pair of scissors | a spoon | a wet towel | a ladder
Why does ice float on water? | It is less dense. | It is colder. | It is white. | It is harder.
Which language is spoken in Brazil? | Portuguese | Spanish | French | Dutch
What is the opposite of "ancient"? | modern | old | enormous | quiet
Which metal is liquid at room temperature? | mercury | iron | copper | aluminium
What does a caterpillar become? | a butterfly | a frog | a spider | a snail
Which keyword defines a function in Python? | def | func | function | define
How many minutes are in two hours? | 120 | 60 | 200 | 90
What causes the tides? | the pull of the Moon | the wind | the heat of volcanoes | the flow of rivers
Which city is the capital of Japan? | Tokyo (東京) | Osaka (大阪) | Seoul (서울) | Beijing (北京)
What is the plural of "mouse"? | mice | mouses | meese | mouse
Which instrument has black and white keys? | the piano | the violin | the flute | the drum
What should you do when a pan of oil catches fire? | Cover it with a lid. | Pour water on it. | Carry it outside. | Blow on it.
Which is the largest animal? | the blue whale | the elephant | the giraffe | the polar bear
What colour do blue and yellow paint make? | green | purple | orange | brown
Which month comes after September? | October | August | November | January
What does a thermometer measure? | temperature | pressure | speed | weight
Which shape has three sides? | a triangle | a square | a circle | a hexagon
Where do penguins mostly live? | in Antarctica | in the Sahara | at the North Pole | in the Amazon
What makes bread rise? | yeast | salt | butter | cold water
What is the chemical formula of water? | H2O | CO2 | NaCl | O2
Which direction does the Sun rise in? | the east | the west | the north | the south
What is half of ninety? | forty-five | thirty | fifty | nineteen
"""  # noqa: E501


def write_task(directory: Path) -> None:
    items = directory / "items.jsonl"
    with items.open("w", encoding="utf-8") as file:
        for index, line in enumerate(ITEMS.splitlines()):
            question, answer, *choices = line.split(" | ")
            choices.insert(index % 4, answer)
            print(
                json.dumps({"question": question, "choices": choices, "label": index % 4}),
                file=file,
            )
    task = {
        "task": "everyday",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(items)},
            "cache_dir": str(directory / "cache"),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (directory / "everyday.yaml").write_text(json.dumps(task), encoding="utf-8")  # JSON is YAML


def run_lm_eval(oracle: str, directory: Path, model_type: str, arguments: str) -> list[list[float]]:
    """Print the task's scores, and return the log-likelihood of each choice of each item."""
    output = directory / model_type
    command = [oracle, "-m", "lm_eval", "--model", model_type, "--model_args", arguments]
    command += ["--tasks", "everyday", "--include_path", str(directory), "--batch_size", "8"]
    command += ["--device", "cpu", "--log_samples", "--output_path", str(output)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"lm-eval failed with {model_type}:\n{result.stderr[-3000:]}")
    lines = next(output.rglob("samples_*.jsonl")).read_text(encoding="utf-8").splitlines()
    samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
    scores = {name: mean(sample[name] for sample in samples) for name in ("acc", "acc_norm")}
    print(f"{model_type:18}", *(f"{name} {score:.4f}" for name, score in scores.items()))
    return [[float(score) for score, _ in sample["filtered_resps"]] for sample in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--oracle", default=sys.executable, metavar="PYTHON")
    options = parser.parse_args()
    model, oracle = options.model, options.oracle
    with tempfile.TemporaryDirectory() as name:
        write_task(directory := Path(name))
        with run_llmrun_server(model) as server:
            arguments = f"model={model},base_url={server.url}/v1/completions,num_concurrent=2"
            actual = run_lm_eval(oracle, directory, "local-completions", arguments)
        expected = run_lm_eval(oracle, directory, "hf", f"pretrained={model},dtype=float32")

    items = list(zip(actual, expected, strict=True))
    errors = [abs(a - b) for item in items for a, b in zip(*item, strict=True)]
    agreement_count = sum(a.index(max(a)) == b.index(max(b)) for a, b in items)
    print(f"the same answer on {agreement_count} of {len(items)} items")
    print(f"error of {len(errors)} log-likelihoods: mean {mean(errors):.3f}, max {max(errors):.3f}")
    sys.exit(0 if mean(errors) <= MEAN_TOLERANCE and max(errors) <= MAX_TOLERANCE else 1)


if __name__ == "__main__":
    main()
