"""Reads the causes that rules can give from their source. A part that varies is written `*`."""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import seqcheck.rules
from seqcheck.processes import collective_checker
from seqcheck.rules import changed_records


def of_rules():
    found = set()
    for entry in pkgutil.iter_modules(seqcheck.rules.__path__):
        module = importlib.import_module(f"seqcheck.rules.{entry.name}")
        tree = ast.parse(inspect.getsource(module))
        for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
            for call in (node for node in ast.walk(function) if isinstance(node, ast.Call)):
                for cause in _given_as_cause(call, module, function):
                    found.update(_values(cause, function, tree))
    return found | _of_changed_records()


def _of_changed_records():
    """Each stands first in a tuple, before its sentence."""
    nodes = [*ast.walk(ast.parse(inspect.getsource(changed_records)))]
    given = [node.value for node in nodes if isinstance(node, ast.Yield)]
    given += [node.elt for node in nodes if isinstance(node, ast.ListComp)]
    firsts = (node.elts[0] for node in given if isinstance(node, ast.Tuple))
    return {first.value for first in firsts if isinstance(first, ast.Constant)}


def of_crashes():
    """Those that seqcheck names. Any other is the name of an error and of the place of it."""
    found = set()
    for file in Path(seqcheck.__file__).parent.rglob("*.py"):
        for call in re.findall(r"\bCrash\([^()]*(?:\([^()]*\)[^()]*)*\)", file.read_text()):
            found.update(re.findall(r'cause="([^"]+)"', call))
    disagreements = inspect.getsource(collective_checker)
    return found | set(re.findall(r'f"([a-z ]+): (?:Rank|\{pair)', disagreements)) | {"dtype"}


def _given_as_cause(call, module, function):
    name = getattr(call.func, "id", "")
    inner = [node for node in ast.walk(function) if getattr(node, "name", None) == name]
    if inner:
        names = [argument.arg for argument in inner[0].args.args]
    elif getattr(getattr(module, name, None), "__module__", "").startswith("seqcheck"):
        names = inspect.signature(getattr(module, name)).parameters
    else:
        return []
    given = dict(zip(names, call.args, strict=False)) | {k.arg: k.value for k in call.keywords}
    return [given["cause"]] if "cause" in given else []


def _values(node, function, tree, place=None):
    """The strings that an expression may be, or that the element at `place` of it may be."""

    def each(nodes, scope=function, place=place):
        return {value for one in nodes for value in _values(one, scope, tree, place)}

    match node:
        case ast.Constant(value=str(text)):
            return {text}
        case ast.JoinedStr(values=parts):
            spellings = {""}
            for part in parts:
                pieces = each([getattr(part, "value", None)]) or {"*"}
                pieces = {part.value} if isinstance(part, ast.Constant) else pieces
                spellings = {start + piece for start in spellings for piece in pieces}
            return spellings
        case ast.IfExp():
            return each([node.body, node.orelse])
        case ast.Tuple(elts=items) if place is not None:
            return each([items[place]], place=None)
        case ast.Call(func=ast.Name(id=name)):
            called = [f for f in tree.body if getattr(f, "name", None) == name]
            ends = [(f, n) for f in called for n in ast.walk(f) if isinstance(n, ast.Return)]
            return {value for scope, end in ends for value in each([end.value], scope)}
        case ast.Name(id=name):
            return set(_assigned(name, function, tree))
    return set()


def _assigned(name, function, tree):
    """A name may also be a key of a table that is named in a loop or indexed with it."""
    nodes = list(ast.walk(function))
    tables = set()
    for node in nodes:
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        names = [getattr(item, "id", None) for item in getattr(target, "elts", [target])]
        if isinstance(node, ast.Assign) and name in names:
            place = names.index(name) if len(names) > 1 else None
            others = ast.Module([n for n in nodes if isinstance(n, ast.Assign) and n is not node])
            yield from _values(node.value, others, tree, place)
        elif isinstance(node, ast.For) and names[0] == name:
            tables.add(ast.unparse(node.iter).removesuffix(".items()"))
        elif isinstance(node, ast.Subscript) and ast.unparse(node.slice) == name:
            tables.add(ast.unparse(node.value))
    for node in nodes:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in tables:
            keys = getattr(node.value, "keys", ())
            yield from (key.value for key in keys if isinstance(key, ast.Constant))
