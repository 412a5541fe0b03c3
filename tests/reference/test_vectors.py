import doctest
import importlib
import json
import pkgutil
import re

import numpy as np
import pytest
from verdicts import ROOT

from seqcheck import Layout, reference
from seqcheck.rules.rule import RULES

VECTORS = json.loads((ROOT / "reference/vectors.json").read_text())
SPECIFICATION = (ROOT / "reference/specification.md").read_text()
CLAUSES = dict(re.findall(r"(?m)^(\d+)\. (.*\n(?: .*\n)*)", SPECIFICATION))


def assert_gives(found, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_gives(found[key], value)
    elif isinstance(found, list | tuple):
        for item, value in zip(found, expected, strict=True):
            assert_gives(item, value)
    else:
        assert (found.tolist() if isinstance(found, np.ndarray) else found) == expected


@pytest.mark.parametrize("vector", VECTORS, ids=lambda v: f"{v['clause']}-{v['function']}")
def test_vector(vector):
    function, options = getattr(reference, vector["function"]), vector.get("options", {})
    arguments = [
        Layout(**a["layout"]) if isinstance(a, dict) and "layout" in a else a
        for a in vector["arguments"]
    ]
    if "refuses" in vector:
        with pytest.raises(ValueError, match=re.escape(vector["refuses"])):
            function(*arguments, **options)
    elif "keys" in vector:
        assert list(function(*arguments, **options)) == vector["keys"]
    else:
        assert_gives(function(*arguments, **options), vector["gives"])


def test_every_clause_has_a_vector():
    assert {vector["clause"] for vector in VECTORS} == set(map(int, CLAUSES))


def named(kind, clause):
    listed = re.search(rf"- {kind}: ((?:`[^`]+`,?\s+)+)", CLAUSES[clause])
    assert listed, f"clause {clause} has no list of {kind}"
    return set(re.findall(r"`([^`]+)`", listed[1]))


@pytest.mark.parametrize("clause", CLAUSES)
def test_a_clause_names_functions_rules_and_properties_that_exist(clause):
    functions = {*reference.__all__, *(f"Layout.{name}" for name in vars(Layout))}
    properties = {
        f"{path.name}::{name}"
        for path in ROOT.glob("properties/test_*.py")
        for name in re.findall(r"(?m)^def (test_\w+)", path.read_text())
    }
    assert named("Functions", clause) - functions == set()
    assert named("Rules", clause) - RULES.keys() == set()
    assert named("Properties", clause) - properties == set()


def test_every_function_has_a_clause():
    assert set(reference.__all__) <= {name for c in CLAUSES for name in named("Functions", c)}


def test_docstring_examples():
    names = [f"seqcheck.reference.{m.name}" for m in pkgutil.iter_modules(reference.__path__)]
    results = [
        doctest.testmod(importlib.import_module(n)) for n in [*names, "seqcheck.core.layout"]
    ]
    assert sum(result.attempted for result in results) > 20
    assert sum(result.failed for result in results) == 0
