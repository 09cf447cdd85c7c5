"""Fail if requirements.lock disagrees with pyproject.toml or names a URL. Needs no network."""

import sys
import tomllib
from collections import defaultdict
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent


def get_declared_requirements(pyproject):
    project = pyproject["project"]
    groups = [
        pyproject["build-system"]["requires"],
        project["dependencies"],
        *project["optional-dependencies"].values(),
        *pyproject["dependency-groups"].values(),
    ]
    return [Requirement(text) for group in groups for text in group]


def parse_pin(text):
    """Return (name, version) of `name==version ; marker`, or None for a URL, option or range."""
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        return None
    if [specifier.operator for specifier in requirement.specifier] != ["=="]:
        return None
    return canonicalize_name(requirement.name), next(iter(requirement.specifier)).version


def find_mismatches(requirements, lock_text):
    declared_names = {canonicalize_name(requirement.name) for requirement in requirements}
    locked_versions = defaultdict(list)
    for line in lock_text.splitlines():
        text, _, annotation = map(str.strip, line.partition("#"))
        if not text:
            continue
        if not (pin := parse_pin(text)):
            yield f"{text} is not of the form name==version"
            continue
        name, version = pin
        locked_versions[name].append(version)
        if "pyproject.toml" in annotation and name not in declared_names:
            yield f"{name} is locked as a direct dependency but is not declared"
    for requirement in requirements:
        versions = locked_versions[canonicalize_name(requirement.name)]
        if not versions:
            yield f"{requirement.name} is not locked"
        for version in versions:
            if not requirement.specifier.contains(version, prereleases=True):
                yield f"{requirement.name}=={version} does not satisfy {requirement.specifier}"


if __name__ == "__main__":
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    lock_text = (ROOT / "requirements.lock").read_text(encoding="utf-8")
    if mismatches := list(find_mismatches(get_declared_requirements(pyproject), lock_text)):
        sys.exit("\n  ".join(["requirements.lock is out of date; run `make lock`:", *mismatches]))
