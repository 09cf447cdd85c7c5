"""Regenerate tests/fixtures from the tiny seeded models that scripts/fixtures describes.

Each gets a Hugging Face directory, its GGUF from llama.cpp's converter, and transformers' float32
logits. The name `variants` records the dense decoders' config_variants.json and config keys.
Requires torch, transformers, sentencepiece and protobuf.

    python scripts/make_fixtures.py PATH/TO/llama.cpp [NAME ...]
    python scripts/make_fixtures.py PATH/TO/llama.cpp [NAME ...] --real-widths .venv/bin/python
"""

import argparse
import dataclasses
import importlib
import json
import logging
import pkgutil
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import fixtures
import numpy as np
import transformers
from fixtures import dense
from fixtures.common import VOCAB_SIZE, Fixture
from fixtures.real_widths import check_real_widths

OUTPUT_DIRECTORY = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
POSITION_COUNT = 224
VARIANT_POSITIONS = slice(60, 64)
RECORDED_IDS = np.arange(0, VOCAB_SIZE, 4)  # a quarter of the logits, to keep the files small


def collect_fixtures(table_name: str) -> dict[str, Fixture]:
    module_names = (each.name for each in pkgutil.iter_modules(fixtures.__path__, "fixtures."))
    tables = (getattr(importlib.import_module(name), table_name, {}) for name in module_names)
    return {name: fixture for table in tables for name, fixture in table.items()}


def make_fixture(name: str, fixture: Fixture, llama_cpp: Path) -> None:
    root = OUTPUT_DIRECTORY / name
    directory = root / "hf"
    shutil.rmtree(root, ignore_errors=True)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    fixture.write_directory(directory, rng)

    token_ids = rng.integers(0, VOCAB_SIZE, POSITION_COUNT)
    arrays = {"logits": fixture.compute_logits(directory, token_ids)[:, RECORDED_IDS]}
    if fixture.record_extra_arrays:
        arrays |= fixture.record_extra_arrays(directory, token_ids)
    np.savez(root / "expected.npz", tokens=token_ids, ids=RECORDED_IDS, **arrays)
    for file_name in fixture.gguf_files:
        fixture.write_gguf(directory, root / file_name, llama_cpp)

    if name not in dense.FIXTURES:
        write_json(root / "config_keys.json", get_config_keys([fixture]))
    if fixture.config_variants:
        variants = {key: {"fixture": name, **each} for key, each in fixture.config_variants.items()}
        write_json(root / "config_variants.json", variants)
        record_config_variants(root / "config_variants.json", {name: fixture})


def record_config_variants(path: Path, fixtures_by_name: dict[str, Fixture]) -> None:
    """Record the logits of fixtures with modified configs. `drop` lists keys to remove."""
    logits = {}
    for name, variant in json.loads(path.read_text()).items():
        root = OUTPUT_DIRECTORY / variant["fixture"]
        config = json.loads((root / "hf/config.json").read_text())
        text_config = config.get("text_config", config)
        for key in variant.get("drop", ()):
            text_config.pop(key, None)
        text_config |= variant["set"]
        token_ids = np.load(root / "expected.npz")["tokens"][: VARIANT_POSITIONS.stop]
        with tempfile.TemporaryDirectory() as temp_directory:
            directory = shutil.copytree(root / "hf", Path(temp_directory, "hf"))
            write_json(directory / "config.json", config)
            all_logits = fixtures_by_name[variant["fixture"]].compute_logits(directory, token_ids)
        logits[name] = all_logits[VARIANT_POSITIONS, RECORDED_IDS]
    np.savez(path.with_suffix(".npz"), **logits)


def get_config_keys(models: Iterable[Fixture]) -> list[str]:
    """Return the keys that transformers defines, each of which the tests must classify."""
    configs = (fixture.create_config().get_text_config() for fixture in models)
    return get_public_keys(field.name for each in configs for field in dataclasses.fields(each))


def get_public_keys(keys: Iterable[str]) -> list[str]:
    return sorted({key for key in keys if not key.startswith("_")})


def record_shared_variants_and_keys() -> None:
    record_config_variants(OUTPUT_DIRECTORY / "config_variants.json", dense.FIXTURES)
    keys = {
        "config": get_config_keys(dense.FIXTURES.values()),
        "generation_config": get_public_keys(vars(transformers.GenerationConfig())),
    }
    write_json(OUTPUT_DIRECTORY / "transformers_keys.json", keys)


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("llama_cpp", type=Path, help="a llama.cpp source tree")
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument(
        "--real-widths",
        metavar="PYTHON",
        help="write nothing, and compare the llmrun that PYTHON imports with transformers",
    )
    parser.add_argument(
        "--interpreter", action="store_true", help="with --real-widths, also run the interpreter"
    )
    arguments = parser.parse_args()
    sys.path[1:1] = [str(arguments.llama_cpp), str(arguments.llama_cpp / "gguf-py")]
    logging.basicConfig(level=logging.ERROR)  # overrides the converter's level
    if python := arguments.real_widths:
        models = collect_fixtures("REAL_WIDTH_MODELS")
        for name in arguments.names or models:
            check_real_widths(
                name, models[name], arguments.llama_cpp, python, arguments.interpreter
            )
        return
    models = collect_fixtures("FIXTURES")
    for name in arguments.names or [*models, "variants"]:
        if name == "variants":
            record_shared_variants_and_keys()
        else:
            make_fixture(name, models[name], arguments.llama_cpp)


if __name__ == "__main__":
    main()
