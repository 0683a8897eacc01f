"""A digest of a user's method that changes when its code, or anything that it uses, does."""

import dis
import functools
import importlib
import io
import pickle
import sys
import sysconfig
import types
from collections.abc import Iterator
from importlib.metadata import packages_distributions, version
from pathlib import Path

import torch

from cllib.runs.experiment import code_digest, digest
from cllib.source import PACKAGE

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Attributes that say where the code lies, and not what it does.
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "_abc_impl"),
    *("__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__"),
}


def fingerprint(value: object) -> tuple[str, list[types.ModuleType]]:
    """The digest, and the user's own modules that went into it."""
    buffer = io.BytesIO()
    describer = _Describer(buffer)
    describer.dump(value)
    return digest(buffer.getvalue()), list(describer.modules.values())


def _is_installed(module_name: str | None) -> bool:
    if module_name in (None, "__main__") or module_name not in sys.modules:
        return False
    file = getattr(sys.modules[module_name], "__file__", None)
    if file is None:
        return True  # built in
    path = Path(file)
    in_a_package_folder = bool({"site-packages", "dist-packages"} & set(path.parts))
    return (
        in_a_package_folder
        or path.is_relative_to(_STANDARD_LIBRARY)
        or path.is_relative_to(PACKAGE)
    )


_distributions = functools.cache(packages_distributions)


@functools.cache
def _release(package: str) -> str:
    if package == "cllib":
        return code_digest()
    return " ".join(sorted(map(version, _distributions().get(package, ()))))


def _code_within(code: types.CodeType) -> list[types.CodeType]:
    nested = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [code, *(inner for each in nested for inner in _code_within(each))]


def _globals_and_imports(function: types.FunctionType) -> dict[str, object]:
    used: dict[str, object] = {}
    for code in _code_within(function.__code__):
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
                used[name] = function.__globals__[name]
            elif instruction.opname == "IMPORT_NAME":
                used[f"import {name}"] = _imported(name)
    return used


def _imported(name: str) -> types.ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError, ValueError:  # optional, or relative
        return None


class _Describer(pickle._Pickler):
    """Pickles the user's functions, classes and modules by what is in them, and others by version.

    It is Python's own slower pickler, since only that lets sets be sorted and the memo be left out
    for strings, both of which differ between processes.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.modules: dict[str, types.ModuleType] = {}
        self._numbers: dict[int, int] = {}
        self._kept: list[object] = []  # so that no id is used twice

    def memoize(self, value: object) -> None:
        if not isinstance(value, str | bytes | tuple):
            super().memoize(value)  # type: ignore[misc]

    def save(self, value: object, save_persistent_id: bool = True) -> None:
        super().save(self._stand_in(value))  # type: ignore[misc]

    def save_reduce(self, function: object, *parts: object, obj: object = None) -> None:
        if obj is not None:
            self.memoize(obj)
        # Iterators over a list's or a dictionary's items become lists.
        self.save((function, [list(p) if isinstance(p, Iterator) else p for p in parts]))

    def _stand_in(self, value: object) -> object:
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            return self._definition(value)
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, torch.Tensor):
            return str(value.dtype), value.requires_grad, value.detach().cpu().double().numpy()
        if isinstance(value, set | frozenset):
            return "set", *sorted(fingerprint(member)[0] for member in value)
        if isinstance(value, staticmethod | classmethod):
            return type(value).__name__, value.__func__
        if isinstance(value, property):
            return "property", value.fget, value.fset
        if isinstance(value, functools.cached_property):
            return "cached", value.func
        if hasattr(value, "cache_info"):
            return "cached", getattr(value, "__wrapped__", None)
        if isinstance(value, types.MappingProxyType):
            return tuple(value.items())
        return value

    def _definition(self, value: type | types.FunctionType | types.ModuleType) -> tuple:
        if id(value) in self._numbers:
            return "again", self._numbers[id(value)]
        self._numbers[id(value)] = len(self._numbers)
        self._kept.append(value)
        home = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
        if _is_installed(home):
            closure = _closure(value) if "<locals>" in getattr(value, "__qualname__", "") else ()
            return home, value.__name__, _release(home.partition(".")[0]), closure
        if home != "__main__" and home in sys.modules:
            self.modules[home] = sys.modules[home]
        if isinstance(value, types.FunctionType):
            defaults = value.__defaults__, value.__kwdefaults__
            return value.__code__, defaults, _closure(value), _globals_and_imports(value)
        if isinstance(value, type):
            members = [item for item in vars(value).items() if item[0] not in _BOOKKEEPING]
            return value.__bases__, tuple(members)
        return tuple(item for item in vars(value).items() if not item[0].startswith("__"))


def _closure(function: object) -> tuple:
    return tuple(cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
