"""Looks through a job's code for a use of `ctx.window`, without running it."""

import dis
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_OWN_PACKAGES = ("fanfold", "fanfold_shared", "fanfold_workers")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def shows_window(functions: Iterable[object]) -> bool:
    """Whether these functions read it, or any of the application's that they lead to by name."""
    found: list[Any] = list(functions)
    packages = {_package_of(each) for each in found if type(each) is FunctionType}
    seen: dict[int, object] = {}  # holding each keeps its id unique
    holders: list[object] = []  # modules, classes and instances
    names = {"__call__"}
    while found:
        thing = found.pop()
        if id(thing) in seen or _package_of(thing) in _OWN_PACKAGES:
            continue
        seen[id(thing)] = thing
        found += _wrapped_by(thing)
        if not _is_applications(thing, packages):
            continue
        if type(thing) is not FunctionType:
            holders.append(thing)
            found += _attributes([thing], names)
            continue
        for code in _with_nested(thing.__code__):
            if _reads_window(code):
                return True
            found += map(thing.__globals__.get, code.co_names)
            found += _attributes(holders, set(code.co_names) - names)
            names.update(code.co_names)
    return False


def _reads_window(code: CodeType) -> bool:
    """Of `ctx` or of an argument, and not as in `self.window` or `ctx.params.window`."""
    if "window" not in code.co_names:
        return False
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    owners = {"ctx", *arguments, *code.co_freevars} - {"self"}
    return any(
        # One instruction may load two variables, of which the last is the owner.
        (owner.argval[-1:] if type(owner.argval) is tuple else (owner.argval,)) == (name,)
        for owner, step in pairwise(dis.get_instructions(code))
        if step.opname == "LOAD_ATTR" and step.argval == "window"
        for name in owners
    )


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


# From here on `type` and `getattr_static` are used, since a lazy proxy would wake at anything else.


def _attributes(holders: Iterable[object], names: set[str]) -> list[object]:
    return [inspect.getattr_static(holder, name, None) for holder in holders for name in names]


def _wrapped_by(thing: Any) -> Iterator[object]:
    kind = type(thing)
    if kind is functools.partial:
        yield from (thing.func, *thing.args, *thing.keywords.values())
    elif kind is MethodType:
        yield from (thing.__func__, thing.__self__)
    elif kind in (staticmethod, classmethod):
        yield thing.__func__
    elif kind is FunctionType:
        for cell in thing.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                yield cell.cell_contents
    yield inspect.getattr_static(thing, "__wrapped__", None)


def _module_of(thing: Any) -> str:
    if issubclass(type(thing), ModuleType):
        return str(thing.__name__)
    is_defined = issubclass(type(thing), FunctionType | type)
    return str((thing if is_defined else type(thing)).__module__)


def _package_of(thing: object) -> str:
    return _module_of(thing).partition(".")[0]


def _is_applications(thing: object, packages: set[str]) -> bool:
    """Libraries have attributes of every name, so only the application's own code is read."""
    path = getattr(sys.modules.get(_module_of(thing)), "__file__", None)
    return _package_of(thing) in packages or bool(path and not path.startswith(_INSTALLED))
