"""Reads `PKG==VERSION`, and says which packages are never replaced."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from seqcheck.core.errors import CannotCheck

Pins = tuple[str, ...]
"""Releases to install, each as `PKG==VERSION`."""

SHARED = (
    "torch", "torchvision", "torchaudio", "triton", "seqcheck",
    "numpy", "typing-extensions", "jinja2", "markupsafe", "sympy", "networkx",
    "packaging", "psutil",
)  # fmt: skip
"""torch, and what torch and seqcheck's workers import. These are always the user's own."""

FOR_A_GPU = (
    "apex", "causal-conv1d", "deep-ep", "flash-attn", "flash-attn-3", "flashinfer-python",
    "grouped-gemm", "mamba-ssm", "sglang", "torchcodec", "transformer-engine", "vllm", "xformers",
)  # fmt: skip
"""Packages that are compiled for a GPU and one torch. As dependencies, they are left out."""

ML_LIBRARIES = {
    "trl": "trl", "transformers": "transformers", "accelerate": "accelerate",
    "datasets": "datasets", "deepspeed": "deepspeed", "peft": "peft", "megatron": "megatron-core",
}  # fmt: skip
"""Libraries that work together only in releases of about the same date, by import name."""

ANY_PYTHON = {"megatron-core": "3.12", "megatron-bridge": "3.12"}
"""Packages installed without their dependencies, whatever Python they declare. From 0.17.1
megatron-core declares 3.12, yet ships 3.11 wheels that run; it needs only SHARED packages. Of
megatron-bridge, only the training step is run."""


def parse_pins(texts: Iterable[str]) -> Pins:
    """Return the pins in one spelling and order, so that equal requests share an environment."""
    pins: dict[str, str] = {}
    for text in texts:
        try:
            requirement = Requirement(text)
            (specifier,) = requirement.specifier
            exact = specifier.operator == "==" and "*" not in specifier.version
        except (InvalidRequirement, ValueError):
            exact = False
        if not exact or requirement.marker or requirement.extras:
            raise CannotCheck(f"Bad pin {text!r}. Write it as PKG==VERSION, such as trl==1.0.0.")
        name = canonicalize_name(requirement.name)
        if name in FOR_A_GPU:
            raise CannotCheck(
                f"{name} cannot be pinned, since it is compiled for a GPU. Install it yourself, "
                "or do without it under --device rehearsal."
            )
        if name in SHARED:
            raise CannotCheck(
                f"{name} cannot be pinned: pinned libraries run over the {name} that is installed. "
                "Install seqcheck in an environment that has the release you want."
            )
        if pins.setdefault(name, specifier.version) != specifier.version:
            raise CannotCheck(
                f"{name} is pinned to both {pins[name]} and {specifier.version}. Keep one."
            )
    return tuple(f"{name}=={version}" for name, version in sorted(pins.items()))


def name_of(pin: str) -> str:
    return pin.partition("==")[0]


def versions_of(pins: Iterable[str]) -> dict[str, str]:
    return dict(pin.partition("==")[::2] for pin in pins)


def parsed(file: Path) -> ast.AST:
    """Return a file's syntax tree, or an empty one if it has none. Importing it will say why."""
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        return ast.parse(file.read_bytes())
    return ast.Pass()


def imports_in(file: Path) -> Iterator[tuple[int, str]]:
    """Yield each dotted name that a file imports, after its number of leading dots."""
    for node in ast.walk(parsed(file)):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield node.level, f"{node.module or ''}.{alias.name}".lstrip(".")


def imported_by(file: Path) -> tuple[str, ...]:
    """Return those of ML_LIBRARIES that a user's file imports, without running the file."""
    names = {name.partition(".")[0] for level, name in imports_in(file) if not level}
    with suppress(OSError, ValueError):
        if b"Trainer" in file.read_bytes():  # seqcheck needs these to run a trainer.
            names |= {"transformers", "accelerate", "datasets"}
    return tuple(sorted(ML_LIBRARIES[name] for name in names & ML_LIBRARIES.keys()))


def mentioned_in(text: str) -> set[str]:
    """Return the libraries that an option such as `--use_peft` or `deepspeed:` turns on."""
    words = {"peft": "peft", "deepspeed": "deepspeed", "liger": "liger-kernel"}
    return {package for word, package in words.items() if word in text.lower()}


def installed_in(folder: Path | None) -> dict[str, metadata.Distribution]:
    """Return the distributions in a folder, by their canonical names."""
    return {canonicalize_name(d.name): d for d in metadata.distributions(path=[str(folder)])}


def requirements(texts: Iterable[str] | None) -> list[Requirement]:
    """Parse these requirements, with canonical names, and leave out any that is not valid."""
    valid = []
    for text in texts or ():
        with suppress(InvalidRequirement):
            requirement = Requirement(text)
            requirement.name = canonicalize_name(requirement.name)
            valid.append(requirement)
    return valid
