"""Read a hyperparameter YAML as people type it, keeping the line of each value."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sb3_nesm.zoo.errors import InputError


class _Loader(yaml.SafeLoader):
    """Reads ``1e-3`` and ``5e4`` as numbers and ``064`` as decimal, and refuses a repeated key."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def construct_number(self, node: yaml.ScalarNode) -> float:
        try:
            if node.tag.endswith("int"):
                return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)
            number = self.construct_yaml_float(node)
        except ValueError, IndexError:
            raise yaml.MarkedYAMLError(problem=f"{node.value!r} is no number", problem_mark=node.start_mark) from None
        # 5e4 is how people write a count, also where no annotation says so, as in a callback's arguments.
        return int(number) if "e" in node.value.lower() and number.is_integer() and abs(number) < 2**53 else number


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)


@dataclass(frozen=True)
class Typed:
    """A key as it stands in the file.

    :param line: its line
    :param words: the text and the line of each value without quotes under it
    """

    line: int
    words: list[tuple[str, int]]


def read_yaml(path: str) -> tuple[Any, dict[tuple[str, ...], Typed]]:
    """A file's content, and its first two levels of keys as typed, by ``(entry,)`` and ``(entry, key)``.

    :param path: the file
    """
    raw = Path(path).read_bytes()
    try:
        loader = _Loader(raw)
        root = loader.get_single_node()
        content = loader.construct_document(root) if root else None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise InputError(f"{path}, line {line}: {error.problem}{context}") from None
    except yaml.reader.ReaderError as error:
        line = raw.count(b"\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line}: unreadable character. Save the file as UTF-8.") from None
    typed: dict[tuple[str, ...], Typed] = {}
    for name, entry in _items(root):
        typed[(name.value,)] = Typed(name.start_mark.line + 1, [])
        for key, value in _items(entry):
            typed[name.value, key.value] = Typed(key.start_mark.line + 1, list(_words(value)))
    return content, typed


def _words(node: yaml.Node) -> Iterator[tuple[str, int]]:
    if not isinstance(node, yaml.ScalarNode):
        for child in node.value:
            yield from _words(child[1] if isinstance(node, yaml.MappingNode) else child)
    elif node.style is None:
        yield node.value, node.start_mark.line + 1


def _items(node: yaml.Node | None) -> list[tuple[yaml.Node, yaml.Node]]:
    return node.value if isinstance(node, yaml.MappingNode) else []
