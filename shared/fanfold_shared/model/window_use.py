"""Looks through a job's code for a use of `ctx.window`, without running it."""

import dis
import functools
import inspect
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from itertools import islice, pairwise
from pathlib import Path
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

from sqlalchemy import TableClause

from fanfold_shared.sources import Rows

_OWN_PACKAGES = ("fanfold", "fanfold_shared", "fanfold_workers")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CONTEXT_NAMES = {"ctx", "_ctx", "context", "_context"}
_MOST_ITEMS = 5_000  # that are read of all lists and dicts, which may hold functions or much data


class CodeUse(NamedTuple):
    reads_window: bool
    words: frozenset[str]  # of its strings and tables, in lower case: some may name a database


def scan(functions: Iterable[object]) -> CodeUse:
    """Reads these functions, and the application's code that they lead to by name."""
    return _Scan(list(functions)).finish()


class _Holder(NamedTuple):
    """A module, a class or an instance."""

    thing: object
    names: set[str]  # of its attributes, since looking up one that it lacks is slow


class _Scan:
    def __init__(self, functions: list[object]) -> None:
        self._found = deque(functions)
        self._items_left = _MOST_ITEMS
        self._packages = {_package_of(each) for each in functions if type(each) is FunctionType}
        self._seen: dict[int, object] = {}  # holding each keeps its id unique
        self._holders: list[_Holder] = []
        self._imported: set[str] = set()
        self._unloaded: dict[str, list[CodeType]] = {}  # by name, what imported modules define
        self._names = {"__call__", "__init__", "__table__"}
        self._words: set[str] = set()
        self._reads_window = False

    def finish(self) -> CodeUse:
        while self._found:
            thing = self._found.popleft()
            if id(thing) not in self._seen:
                self._seen[id(thing)] = thing
                self._visit(thing)
        return CodeUse(self._reads_window, frozenset(self._words))

    def _visit(self, thing: Any) -> None:
        if type(thing) is str:
            self._words.update(re.findall(r"[\w$-]+", thing.lower()))
        elif issubclass(type(thing), TableClause):
            self._found.append(thing.schema and str(thing.schema))
        elif type(thing) is Rows:
            self._found.append(thing.source)
        elif type(thing) in (list, tuple, set, frozenset, dict):
            items = thing.values() if type(thing) is dict else thing
            taken = list(islice(items, self._items_left // 2))
            self._items_left -= len(taken)
            self._found += taken
        elif type(thing) is CodeType:
            self._read(thing, {})
        elif _package_of(thing) not in _OWN_PACKAGES:
            self._found += _held_by(thing)
            is_own = _is_applications(thing, self._packages)
            if type(thing) is FunctionType:
                # A library has attributes of every name, so it is read only where it takes a ctx.
                if is_own or "ctx" in thing.__code__.co_varnames:
                    self._read(thing.__code__, thing.__globals__)
            elif is_own or type(thing) is ModuleType:
                self._holders.append(holder := _Holder(thing, _names_in(thing)))
                self._found += _attributes([holder], self._names)

    def _read(self, function: CodeType, scope: dict[str, Any]) -> None:
        for code in _with_nested(function):
            self._reads_window |= _reads_window(code)
            self._found += [each for each in code.co_consts if type(each) is str]
            self._found += map(scope.get, code.co_names)
            new = set(code.co_names) - self._names
            self._names |= new
            self._found += _attributes(self._holders, new)
            self._found += [each for name in new for each in self._unloaded.get(name, ())]
            self._follow_imports(code, scope.get("__package__") or "")

    def _follow_imports(self, code: CodeType, package: str) -> None:
        """An import inside a function may not have run yet, so the module's file is read."""
        for name in set(_imports(code, package)) - self._imported:
            self._imported.add(name)
            if module := _code_of_module(name):
                for each in _with_nested(module):
                    self._unloaded.setdefault(each.co_name, []).append(each)
                    if each.co_name in self._names:
                        self._found.append(each)
                is_package = module.co_filename.endswith("__init__.py")
                self._follow_imports(module, name if is_package else name.rpartition(".")[0])


def _reads_window(code: CodeType) -> bool:
    """Of an argument, `ctx` or `self.ctx`, and not as in `self.window` or `ctx.params.window`."""
    if "window" in code.co_consts and {"getattr", "attrgetter"} & set(code.co_names):
        return True
    if "window" not in code.co_names:
        return False
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    variables = {*arguments, *code.co_freevars} - {"self"}
    for owner, step in pairwise(dis.get_instructions(code)):
        if step.opname == "LOAD_ATTR" and step.argval == "window":
            # One instruction may load two variables, of which the last is the owner.
            name = owner.argval[-1] if type(owner.argval) is tuple else owner.argval
            if name in _CONTEXT_NAMES or (owner.opname != "LOAD_ATTR" and name in variables):
                return True
    return False


def _imports(code: CodeType, package: str) -> Iterator[str]:
    """The full names of the modules that the code may import."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            base = package.rsplit(".", level.argval - 1)[0] if level.argval else ""
            name = f"{base}.{step.argval}".strip(".")
            yield name
            yield from (f"{name}.{member}" for member in members.argval or ())


def _code_of_module(name: str) -> CodeType | None:
    """Of one of the application's modules, without running it or its packages."""
    parts = name.split(".")
    if not name or parts[0] in _OWN_PACKAGES:
        return None
    stems = [Path(folder, *parts) for folder in sys.path if not folder.startswith(_INSTALLED)]
    for stem in stems:
        for file in (stem / "__init__.py", stem.with_suffix(".py")):
            with suppress(SyntaxError, OSError):  # a broken one is for its import to report
                return SourceFileLoader(name, str(file)).get_code(name)
    return None


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


# From here on `type` and `getattr_static` are used, since a lazy proxy would wake at anything else.


def _names_in(thing: Any) -> set[str]:
    kinds = (*type(thing).__mro__, *(thing.__mro__ if issubclass(type(thing), type) else ()))
    names = {name for kind in kinds for name in vars(kind)}
    own = inspect.getattr_static(thing, "__dict__", None)
    if type(own) in (GetSetDescriptorType, MemberDescriptorType):  # and not a proxy's property
        names.update(object.__getattribute__(thing, "__dict__"))
    return names


def _attributes(holders: Iterable[_Holder], names: set[str]) -> list[object]:
    return [
        inspect.getattr_static(holder.thing, name, None)
        for holder in holders
        for name in names & holder.names
    ]


def _held_by(thing: Any) -> Iterator[object]:
    kind = type(thing)
    if kind is functools.partial:
        yield from (thing.func, *thing.args, *thing.keywords.values())
    elif kind is MethodType:
        yield from (thing.__func__, thing.__self__)
    elif kind in (staticmethod, classmethod):
        yield thing.__func__
    elif kind is property:
        yield thing.fget
    elif kind is functools.cached_property:
        yield thing.func
    elif kind is FunctionType:
        yield from (*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values())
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
    path = getattr(sys.modules.get(_module_of(thing)), "__file__", None)
    return _package_of(thing) in packages or bool(path and not path.startswith(_INSTALLED))
