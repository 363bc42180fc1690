"""Looks through a job's code for the use of an attribute, without running it."""

import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_OWN_PACKAGES = ("fanfold", "fanfold_shared", "fanfold_workers")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def mention(functions: Iterable[object], attribute: str) -> bool:
    """Whether these functions name the attribute, or the application's functions that they name."""
    stack: list[tuple[Any, frozenset[str]]] = [(each, frozenset()) for each in functions]
    packages = {_package_of(each) for each, _ in stack if isinstance(each, FunctionType)}
    seen: dict[tuple[int, frozenset[str]], object] = {}  # holding each keeps its id unique
    while stack:
        thing, names = stack.pop()
        if (id(thing), names) in seen:
            continue
        seen[id(thing), names] = thing
        kind = type(thing)  # isinstance would wake a lazy proxy
        if kind is FunctionType:
            if _is_applications(thing, packages):
                names = frozenset(_names_in(thing.__code__))
                if attribute in names:
                    return True
                stack += [(thing.__globals__.get(name), names) for name in names]
                stack += [(each, names) for each in _enclosed(thing)]
        elif kind is functools.partial:
            stack += [(each, names) for each in (thing.func, *thing.args)]
        elif kind is MethodType:
            stack += [(thing.__func__, names), (thing.__self__, names)]
        elif kind in (staticmethod, classmethod):
            stack.append((thing.__func__, names))
        elif _is_applications(thing, packages):  # a module, a class or an instance
            stack += [(inspect.getattr_static(thing, name, None), names) for name in names]
            stack.append((inspect.getattr_static(thing, "__call__", None), names))
        if inspect.getattr_static(thing, "__wrapped__", None) is not None:
            stack.append((inspect.getattr_static(thing, "__wrapped__"), names))
    return False


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _enclosed(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def _module_of(thing: Any) -> str:
    if issubclass(type(thing), ModuleType):
        return str(thing.__name__)
    is_defined = issubclass(type(thing), FunctionType | type)
    return str((thing if is_defined else type(thing)).__module__)


def _package_of(thing: object) -> str:
    return _module_of(thing).partition(".")[0]


def _is_applications(thing: object, packages: set[str]) -> bool:
    """Libraries have attributes of every name, so only the application's own code is read."""
    package = _package_of(thing)
    if package in _OWN_PACKAGES:
        return False
    path = getattr(sys.modules.get(_module_of(thing)), "__file__", None)
    return package in packages or bool(path and not path.startswith(_INSTALLED))
