import dataclasses
import importlib
import inspect
import pickle
import pkgutil
import re

import griffe
import pytest

import aiotf
from tests.support import ROOT

MODULES = ["aiotf", *(m.name for m in pkgutil.iter_modules(aiotf.__path__, "aiotf.") if "._" not in m.name)]


@pytest.mark.parametrize("module", [importlib.import_module(name) for name in MODULES], ids=MODULES)
def test_what_is_exported_reports_a_public_module(module):
    for value in (getattr(module, name) for name in module.__all__):
        if inspect.isclass(value) or inspect.isfunction(value):
            assert "._" not in value.__module__
            assert pickle.loads(pickle.dumps(value)) is value


def test_the_classes_that_public_calls_return_are_exported():
    package = griffe.load("aiotf", search_paths=[ROOT], try_relative_path=False, allow_inspection=False)
    modules = [package.modules_collection[name] for name in MODULES]
    exported = [module[name] for module in modules for name in module.exports]
    members = [member for item in exported if item.is_class for member in item.all_members.values() if member.is_public]
    annotations = [item.returns for item in exported + members if item.is_function]
    annotations += [item.annotation for item in members if item.is_attribute]
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "aiotf").rglob("*.py"))
    returned = set(re.findall(r"\w+", " ".join(map(str, annotations)))) & set(re.findall(r"(?m)^class (\w+)", sources))
    assert "Timing" in returned
    assert returned <= {item.name for item in exported}


def test_every_public_name_and_member_has_a_docstring():
    """A field is described by its class's docstring, which must then name it."""
    missing = []
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            # Without a docstring, a dataclass makes one of its signature.
            if not value.__doc__ or value.__doc__.startswith(f"{name}("):
                missing.append(name)
            elif inspect.isclass(value):
                missing += [f"{name}.{member}" for member in undescribed_members(value)]
    assert not missing, " ".join(missing)


def undescribed_members(cls):
    if dataclasses.is_dataclass(cls):
        fields = [field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")]
        yield from (name for name in fields if not re.search(rf"\b{name}\b", cls.__doc__))
    for base in (base for base in cls.__mro__ if base.__module__.startswith("aiotf")):
        for name, member in vars(base).items():
            if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                yield from [name] * (not inspect.getdoc(getattr(cls, name)))
