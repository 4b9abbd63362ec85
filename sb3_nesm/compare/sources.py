"""Hashes of the source code that decides a run, found by reading imports and without running any."""

import ast
import hashlib
import importlib.util
import re
import site
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_LIBRARY_FOLDERS = [Path(folder).resolve() for folder in (*site.getsitepackages(), site.getusersitepackages())]


def source_hash(names: Iterable[str], alone: Iterable[str] = ()) -> str:
    """Hash the modules that define some names, and all that they import from this package or from the user's code.

    Comments, docstrings and layout do not count. An installed library counts as a whole where it defines one of the
    names, and not at all where it is only imported.

    :param names: dotted paths of modules, or of things in them. One that leads to no module is passed over.
    :param alone: more modules, whose imports are not followed
    """
    pending, seen = list(names), set()
    parts = {_library_hash(name.partition(".")[0]) for name in pending if _is_library(name)}
    parts |= {_read(_locate(name)[0])[0] for name in alone}
    while pending:
        name = pending.pop()
        if name in seen or _is_library(name):
            continue
        seen.add(name)
        spec, attribute = _locate(name)
        code, imports = _read(spec)
        origins = [origin for bound, origin in imports if bound == attribute]
        if origins and spec and spec.submodule_search_locations:
            # A package that only passes a name on does not bring in the rest of itself.
            pending += origins
        elif code:
            parts.add(code)
            pending += [origin for _, origin in imports]
    return _hash(part.encode() for part in sorted(parts))


def defining_names(thing: Any) -> list[str]:
    """The dotted paths of a function, or of a class and its bases, or of any other object's class and its bases.

    :param thing: the object. A ``functools.partial`` stands for its function.
    """
    thing = getattr(thing, "func", thing)
    thing = thing if hasattr(thing, "__qualname__") else type(thing)
    return [f"{part.__module__}.{part.__qualname__}" for part in getattr(thing, "__mro__", [thing])]


def mentioned_names(value: Any) -> list[str]:
    """Whatever looks like a dotted path in a value, such as the wrappers and callbacks of a zoo entry.

    :param value: anything with a ``repr``
    """
    return re.findall(r"\b[^\W\d]\w*(?:\.[^\W\d]\w*)+", repr(value))


def _hash(chunks: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(chunks)).hexdigest()[:12]


def _top_level(name: str) -> ModuleSpec | None:
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names:
        return None
    try:
        return importlib.util.find_spec(top)
    except ValueError:
        # A script that is run by its path has no spec.
        path = getattr(sys.modules.get(top), "__file__", None)
        return ModuleSpec(top, None, origin=path) if path else None


def _places(spec: ModuleSpec | None) -> list[Path]:
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place).resolve() for place in places if place]


def _is_library(name: str) -> bool:
    return name.partition(".")[0] != "sb3_nesm" and any(
        place.is_relative_to(folder) for place in _places(_top_level(name)) for folder in _LIBRARY_FOLDERS
    )


@cache
def _library_hash(top: str) -> str:
    """The version stands for a library's compiled parts."""
    versions = [found.version.encode() for found in metadata.distributions(name=top)]
    files = [file for place in _places(_top_level(top)) for file in (place, *sorted(place.rglob("*.py")))]
    return _hash([*versions[:1], *(file.read_bytes() for file in files if file.is_file())])


def _locate(name: str) -> tuple[ModuleSpec | None, str]:
    """The innermost module on a dotted path, and the name that follows it there."""
    spec = _top_level(name)
    for part in name.split(".")[1:]:
        inner = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
        if spec is None or inner is None:
            return spec, part
        inner.name = f"{spec.name}.{part}"
        spec = inner
    return spec, ""


def _read(spec: ModuleSpec | None) -> tuple[str, list[tuple[str, str]]]:
    """A module's hash, and for each of its imports the name bound and the dotted path."""
    if spec is None or spec.origin is None or not Path(spec.origin).is_file():
        return "", []
    return _parse(Path(spec.origin).read_bytes(), spec.parent)


@cache
def _parse(source: bytes, package: str) -> tuple[str, list[tuple[str, str]]]:
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:
        # A compiled extension, or a module whose runs will fail and say why.
        return _hash([source]), []
    for node in ast.walk(tree):
        documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node)
        if documented:
            del node.body[0]  # type: ignore[attr-defined]
    return _hash([ast.unparse(tree).encode()]), list(_imports(tree, package))


def _imports(tree: ast.AST, package: str) -> Iterator[tuple[str, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            for alias in node.names:
                yield alias.asname or alias.name, ".".join(filter(None, [base, node.module, alias.name]))
