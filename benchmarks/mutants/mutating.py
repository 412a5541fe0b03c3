"""Makes mutants of the reference, each with one small change, and puts one in its place."""

import ast
import copy
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from seqcheck import reference

FOLDER = Path(reference.__file__).parent
ORACLES = ("rollouts.py", "images.py")
"""No target runs these. The rules hold trainers to them, and `properties/` tests them."""
OPERATORS = {
    ast.Add: [ast.Sub], ast.Sub: [ast.Add], ast.Mult: [ast.Add], ast.Div: [ast.Mult],
    ast.FloorDiv: [ast.Mod], ast.Mod: [ast.FloorDiv], ast.BitAnd: [ast.BitOr],
    ast.BitOr: [ast.BitAnd], ast.And: [ast.Or], ast.Or: [ast.And],
    ast.Lt: [ast.LtE, ast.GtE], ast.LtE: [ast.Lt, ast.Gt], ast.Gt: [ast.GtE, ast.LtE],
    ast.GtE: [ast.Gt, ast.Lt], ast.Eq: [ast.NotEq], ast.NotEq: [ast.Eq], ast.Is: [ast.IsNot],
    ast.IsNot: [ast.Is], ast.In: [ast.NotIn], ast.NotIn: [ast.In],
}  # fmt: skip
OPPOSITES = [("min", "max"), ("minimum", "maximum"), ("any", "all"), ("zeros", "ones")]
OPPOSITES += [("zeros_like", "ones_like"), ("tile", "repeat"), ("popleft", "pop")]
NAMES = dict(OPPOSITES) | {second: first for first, second in OPPOSITES}
ANNOTATIONS = ("annotation", "returns")


@dataclass(frozen=True)
class Mutant:
    file: str
    line: int
    change: str
    lines: range | None
    """The lines that must run for it to matter, or None if it acts when the module is imported."""
    path: tuple
    replacement: ast.AST


def mutants():
    for file in sorted(FOLDER.glob("[!_]*.py")):
        if file.name in ORACLES:
            continue
        for node, path, lines in _nodes(tree(file.name), (), None):
            for new in _replacements(node):
                change = f"{_brief(node)}  ->  {_brief(new)}"
                yield Mutant(file.name, node.lineno, change, lines, path, new)


def _brief(node):
    return ast.unparse(node).partition("\n")[0]


@cache
def tree(file):
    return ast.parse((FOLDER / file).read_text())


def _nodes(parent, path, lines):
    """Every node but those of annotations, docstrings and the messages of errors."""
    for field, value in ast.iter_fields(parent):
        for index, node in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if not isinstance(node, ast.AST) or field in ANNOTATIONS or _is_prose(node):
                continue
            here, span = (*path, (field, index)), lines
            if isinstance(node, ast.FunctionDef) or (lines and isinstance(node, ast.stmt)):
                span = range(node.lineno, node.end_lineno + 1)
            yield node, here, span
            if not isinstance(node, ast.Raise):
                yield from _nodes(node, here, span)


def _is_prose(node):
    if isinstance(node, ast.Subscript):
        return ast.unparse(node.value) in ("Literal", "NDArray", "dict")
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _but(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _replacements(node):
    match node:
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value)):
            yield from (ast.Constant(value + 1), ast.Constant(value - 1))
        case ast.Constant(value=str(value)):
            yield ast.Constant(f"X{value}")
        case ast.BinOp() | ast.BoolOp() | ast.AugAssign():
            yield from (_but(node, op=op()) for op in OPERATORS.get(type(node.op), ()))
        case ast.Compare(ops=ops):
            for at, old in enumerate(ops):
                for op in OPERATORS[type(old)]:
                    yield _but(node, ops=[*ops[:at], op(), *ops[at + 1 :]])
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.If() | ast.IfExp():
            yield from (_but(node, test=ast.Constant(value)) for value in (True, False))
        case ast.Call(func=func, keywords=keywords):
            field = "id" if isinstance(func, ast.Name) else "attr"
            if other := NAMES.get(getattr(func, field, None)):
                yield _but(node, func=_but(func, **{field: other}))
            for at in range(len(keywords)):
                yield _but(node, keywords=keywords[:at] + keywords[at + 1 :])
        case ast.Continue():
            yield ast.Break()
    # Deleting the only assignment to a name gives a NameError, which any test would catch.
    stores = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)
    if stores or isinstance(node, ast.Expr | ast.AugAssign | ast.Raise | ast.Delete):
        yield ast.Pass()


@cache
def dependants():
    """The reference and its target, compiled, in the order in which their imports finished."""
    users = ("whole_batches", "reference", "builtin.reference")
    prefixes = ("seqcheck.reference", *(f"seqcheck.targets.{name}" for name in users))
    return [
        (module, compile(Path(module.__file__).read_text(), module.__file__, "exec"))
        for name, module in sys.modules.items()
        if name.startswith(prefixes)
    ]


def install(mutant):
    """For good, so only in a process that was forked for it."""
    parent = root = tree(mutant.file)
    *way, (field, index) = mutant.path
    for name, at in way:
        parent = getattr(parent, name) if at is None else getattr(parent, name)[at]
    if index is None:
        setattr(parent, field, mutant.replacement)
    else:
        getattr(parent, field)[index] = mutant.replacement
    file = str(FOLDER / mutant.file)
    for module, code in dependants():
        if module.__file__ == file:
            code = compile(ast.fix_missing_locations(root), file, "exec")
        exec(code, vars(module))


def covering(function, *arguments):
    """What a call returns, and the (file, line) of each line of the reference that it ran."""
    lines, folder = set(), str(FOLDER)

    def trace(frame, event, _):
        place, _, file = frame.f_code.co_filename.rpartition("/")
        if place != folder:
            return None
        lines.add((file, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        return function(*arguments), lines
    finally:
        sys.settrace(None)


def reaches(lines, mutant):
    return mutant.lines is None or any((mutant.file, line) in lines for line in mutant.lines)
