"""Who calls what. A node calls a function through an attribute, or by having its name as its op."""

from collections.abc import Iterable, Mapping
from typing import Any

from aiotf._util.toposort import needs_first
from aiotf._values import protos


def functions_in(attr_value: Any) -> list[Any]:
    """The NameAttrLists of an AttrValue."""
    return [attr_value.func] if attr_value.HasField("func") else list(attr_value.list.func)


def function_attrs(node: Any) -> list[Any]:
    """The NameAttrLists in all of a NodeDef's attributes."""
    return [function for key in sorted(node.attr) for function in functions_in(node.attr[key])]


def names_called(node: Any) -> list[str]:
    """Each name in a NodeDef that may be a function's: its op, and then its function attributes."""
    return [node.op, *(function.name for function in function_attrs(node))]


def redirect(node: Any, names: Mapping[str, str]) -> None:
    """Make a NodeDef call the new name of each function that has one."""
    node.op = names.get(node.op, node.op)
    for function in function_attrs(node):
        function.name = names.get(function.name, function.name)


def functions_called_by(nodes: Iterable[Any], library: Mapping[str, Any]) -> dict[str, Any]:
    """The FunctionDefs that `nodes` call, directly or not, by name. A function precedes its callers.

    `library` may hold them serialized. Then only those that are called are parsed.
    """
    found: dict[str, Any] = {}

    def called(callers: Iterable[Any]) -> list[str]:
        return [name for node in callers for name in names_called(node) if name in library]

    def callees(name: str) -> list[str]:
        function = library[name]
        found[name] = protos.FunctionDef.FromString(function) if isinstance(function, bytes) else function
        return called(found[name].node_def)

    return {name: found[name] for name in needs_first(called(nodes), callees)} if library else {}
