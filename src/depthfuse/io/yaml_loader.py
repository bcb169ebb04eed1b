"""A YAML loader that keeps scalars as strings, rejects duplicate keys, and limits nesting and aliases."""

from collections import Counter
from typing import Any, NamedTuple

import yaml

MAX_DEPTH = 50  # of nested lists and mappings, with aliases expanded
MAX_ALIASED_SIZE = 1_000_000  # the characters that all aliases of a document stand for, plus one per node

_MERGE_KEY = "<<"


class ContentError(Exception):
    """Well-formed YAML that is refused. The arguments are the `problem` and the `fix` of a FileError."""


class _Extent(NamedTuple):
    """The size and the height of a node with its aliases expanded."""

    size: int
    height: int


class LimitedLoader(yaml.BaseLoader):
    """Measures each node as it is parsed, so that a document is refused before anything expands its aliases."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._aliased_size = 0
        self._extents: dict[yaml.Node, _Extent] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Return the next node. Raise ContentError if it exceeds a limit."""
        is_alias = self.check_event(yaml.AliasEvent)
        _require_depth(self._depth)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._extents[node] = self._measure_node(node)
            return node
        if node not in self._extents:
            raise ContentError("has an alias inside its own anchor.", "Write the value without that alias.")
        extent = self._extents[node]
        _require_depth(self._depth + extent.height)
        self._aliased_size += extent.size
        if self._aliased_size > MAX_ALIASED_SIZE:
            raise ContentError(
                f"has aliases that expand to more than {MAX_ALIASED_SIZE:,} characters.", "Use fewer aliases."
            )
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        """Return a mapping with its merge key resolved. Raise ContentError for a duplicate key."""
        key_counts = Counter(str(key.value) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key, count in key_counts.items():
            if count > 1:
                raise ContentError(f"has the duplicate key {key!r}.", "Remove one of the two entries.")
        mapping = super().construct_mapping(node, deep)
        sources = mapping.pop(_MERGE_KEY, [])
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, dict):
                raise ContentError(f"has a key {_MERGE_KEY} without a mapping.", "Give it the alias of a mapping.")
            mapping = source | mapping
        return mapping

    def _measure_node(self, node: Any) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(1 + len(node.value), 0)
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        extents = [self._extents[child] for child in children]
        return _Extent(1 + sum(item.size for item in extents), 1 + max((item.height for item in extents), default=0))


def _require_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ContentError(f"is nested more than {MAX_DEPTH} levels deep.", "Remove the nested lists or mappings.")
