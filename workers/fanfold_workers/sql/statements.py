"""What a handler's SQL does, as far as its text shows.

Where the text leaves doubt, a statement is taken to do more: that costs a needless check at worst.
"""

import re
from collections.abc import Iterator, Set
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

_MYSQL = ("mysql", "mariadb")
_FLAGS = re.IGNORECASE | re.DOTALL
_COMMENT = r"--[^\n]*|/\*.*?\*/"
_START = rf"(?:\s|{_COMMENT}|#[^\n]*)*+"
_ENDS = r"commit|end|abort|rollback(?!\s+(?:work\s+|transaction\s+)?to\b)|prepare\s+transaction"
_ENDS_ON_MYSQL = (
    r"begin(?!\s+not\b)|start\s+transaction|truncate|alter|rename|lock\s+tables?|"
    r"set(?=\s.*?\bautocommit\s*:?=)|"
    r"(?:create|drop)(?!\s+(?:or\s+replace\s+)?temporary\b|\s+prepare\b)|grant|revoke|flush|reset|"
    r"(?:analyze|optimize|check|repair)(?=\s+(?:\w+\s+)?tables?\b)"
)
_WRAPPERS_ON_MYSQL = r"(?:set\s+statement\s.*?\sfor\s+|execute\s+immediate\s*['\"]\s*)?"
_ENDING = re.compile(rf"{_START}({_ENDS})\b", _FLAGS)
_ENDING_ON_MYSQL = re.compile(rf"{_START}{_WRAPPERS_ON_MYSQL}({_ENDS}|{_ENDS_ON_MYSQL})\b", _FLAGS)
_SETTING = re.compile(rf"{_START}(?:use|set(?!\s+(?:statement|constraints)\b))\b", _FLAGS)
_LOCAL_SETTING = re.compile(rf"{_START}set\s+(?:local|transaction)\b", _FLAGS)
_CONFIG = re.compile(r"\bset_config\s*\(", _FLAGS)
_LOCAL_CONFIG = re.compile(r",\s*true\s*\)", _FLAGS)
_NOT_CODE = re.compile(
    rf"""\be'(?:\\.|[^'\\])*+'|'[^']*+'|"[^"]*+"|\$(\w*)\$.*?\$\1\$|{_COMMENT}|"""
    r"\bbegin\s+atomic\b.*?;\s*end\b",
    _FLAGS,
)
_TOKEN = r"""(?P<quoted>"(?:[^"]|"")*+"|`(?:[^`]|``)*+`)|%%|%\(.*?\)s|%s|[\w$]+|\S"""
_STANDARD_TOKEN = re.compile(
    rf"(?P<skipped>\be'(?:\\.|[^'\\])*+'|'[^']*+'|\$(\w*)\$.*?\$\2\$|{_COMMENT})|{_TOKEN}", _FLAGS
)
_MYSQL_TOKEN = re.compile(rf"(?P<skipped>'(?:\\.|[^'\\])*+'|{_COMMENT}|#[^\n]*)|{_TOKEN}", _FLAGS)

# After these words, as in FOR UPDATE and DO UPDATE, no table's name follows UPDATE or DELETE.
_BEFORE_A_CLAUSE = {"for", "key", "do", "on"}
_CALLS = {"call", "do", "execute", "begin"}
_ABOUT_ROWS = {"select", "with", "(", "insert", "update", "delete", "merge", "replace", "copy"}
_TAKES_WHOLE_TABLE = {"create", "alter", "drop", "truncate", "lock", "reindex", "cluster"}
_AFTER_TARGET = ("(", "values", "value", "select", "set", "using", "as", "with", "like", ";")
_HIDES_ROWS = {"group", "distinct", "having", "union", "intersect", "except", "join"}
_LOCKING = {("for", "update"), ("for", "share"), ("for", "no"), ("for", "key"), ("lock", "in")}
_NO_FUNCTIONS = {"select", "from", "where", "and", "or", "not", "in", "as", "values", "(", ",", "="}
_AFTER_FROM = {"where", "order", "limit", "offset", "fetch"}
_BEFORE_A_TABLE = {"from", "join", "straight_join"}
_AFTER_TABLES = {"select", "where", "set", "group", "order", "limit", "returning", "values", ";"}
_MODIFIERS = {
    *("only", "into", "table", "lateral", "if", "not", "exists", ".", "["),
    *("low_priority", "high_priority", "delayed", "quick", "ignore", "or", "replace"),
}
_AFTER_ROWS = {
    *("group", "having", "window", "order", "limit", "offset", "fetch", "returning", "into"),
    *("union", "intersect", "except", "with", ";"),
}
_CLOCKS = {
    *("now", "current_timestamp", "current_time", "localtimestamp", "localtime", "age", "sysdate"),
    *("utc_timestamp", "unix_timestamp", "curtime", "statement_timestamp", "transaction_timestamp"),
}
_SCHEMA_TO_TRANSLATE = re.compile(r"__\[SCHEMA_.*?\]\.")
_TRUNCATE = re.compile(
    rf"{_START}truncate\s+(.*?)\s*(?:\b(?:restart|continue|cascade|restrict)\b|;|$)", _FLAGS
)
_PARTIAL_LOCK = re.compile(r"\bfor\s+(?:no\s+key\s+update|update|share)\s+of\s[^()]*$", _FLAGS)
_LONGEST_CACHED = 20_000


class Statement(NamedTuple):
    """Names are in lower case, and without their schema."""

    ending: str | None  # the words by which it would commit or roll back
    names: frozenset[str]  # every word in it
    spellings: frozenset[str]  # those with capitals, as they are written
    functions: frozenset[str]  # every word before a bracket
    sources: frozenset[str]  # the tables after FROM and JOIN
    changes: frozenset[str]  # the tables whose rows it may update or delete
    inserts: frozenset[str]
    insert_columns: frozenset[str] | None  # None if it lists none, and so may give all
    assigns: frozenset[str]  # the columns that it may set
    deletes: bool
    is_call: bool  # of a procedure or a block, which may do anything
    is_read: bool  # and one that takes no locks
    is_plain_read: bool  # it gives rows of one table as they are, so FOR UPDATE can be added
    is_copy: bool  # it selects into a table or a variable, so the handler never gets the rows
    is_volatile: bool  # its answer depends on the clock or on chance
    takes_whole: frozenset[str]  # the tables that it creates, alters or locks, hidden from others
    is_about_rows: bool  # it reads or writes rows, and sets or creates nothing
    is_setting: bool
    outlasts_transaction: bool
    savepoint: str | None  # the one that it makes
    rolls_back_to: str | None
    releases: str | None


class _Token(NamedTuple):
    text: str  # in lower case. A quoted name starts with ", so that it is never a keyword.
    spelling: str
    start: int
    depth: int  # in brackets


def parse(sql: str, dialect: str) -> Statement:
    return _parse(sql, dialect) if len(sql) > _LONGEST_CACHED else _parse_once(sql, dialect)


def each_of(sql: str, dialect: str) -> list[str]:
    """PostgreSQL alone takes several statements in one string."""
    if dialect == "postgresql" and ";" in sql:
        return _NOT_CODE.sub(" ", sql).split(";")
    return [sql]


def ending_of(statement: str, dialect: str) -> str | None:
    found = (_ENDING_ON_MYSQL if dialect in _MYSQL else _ENDING).match(statement)
    return found[1].upper() if found else None


def as_locking_read(sql: str, dialect: str, columns: str) -> tuple[str, int] | None:
    """The SELECT that locks the rows which an UPDATE or DELETE of one table would change.

    The number says how many of the statement's first parameters it leaves out.
    """
    tokens = list(_tokens(sql, dialect))
    outer = [token for token in tokens if not token.depth and token.text != ";"]
    words = [token.text for token in outer]
    is_delete = words[:2] == ["delete", "from"]
    if not (is_delete or words[0] == "update") or {"using", "join", "from"} & set(words[2:]):
        return None

    def start_of(*keywords: str) -> int:
        end = tokens[-1].start if tokens[-1].text == ";" else len(sql)
        return next((token.start for token in outer if token.text in keywords), end)

    table = sql[outer[1 + is_delete].start : start_of("set", "where", "returning")]
    where, end = start_of("where", "order", "limit", "returning"), start_of("returning")
    left_out = sum(token.text in ("%s", "?") for token in tokens if token.start < where)
    lock = "" if dialect == "sqlite" else "\nFOR UPDATE"
    return f"SELECT {columns} FROM {table} {sql[where:end]}{lock}", left_out


def rows_behind(sql: str, parameters: Any, dialect: str) -> list[tuple[str, Any]]:
    """A SELECT * with its parameters for each outermost query: its rows before any computing."""
    tokens = list(_tokens(sql, dialect))
    depth = min((token.depth for token in tokens if token.text == "select"), default=0)
    placeholders = [token.start for token in tokens if token.text in ("%s", "?")]

    def clause(first: int, ends: Set[str]) -> range:
        for token, after in pairwise([*tokens[first:], tokens[first]]):
            is_upsert = token.text == "on" and after.text in ("conflict", "duplicate")
            if token.depth < depth or (token.depth == depth and (token.text in ends or is_upsert)):
                return range(tokens[first].start, token.start)
        return range(tokens[first].start, len(sql))

    queries: list[tuple[str, Any]] = []
    common, is_selecting = range(0), False  # the WITH clause
    for place, token in enumerate(tokens):
        if token.depth != depth:
            continue
        if token.text == "with" and not queries:
            common = clause(place, {"select", "insert"})
        elif token.text == "select":
            is_selecting = True
        elif token.text == "from" and is_selecting and tokens[place - 1].text != "distinct":
            rows, is_selecting, given = clause(place, _AFTER_ROWS), False, parameters
            if isinstance(parameters, tuple | list):
                pairs = zip(placeholders, parameters, strict=False)
                given = type(parameters)(value for at, value in pairs if at in common or at in rows)
            query = f"{sql[common.start : common.stop]} SELECT * {sql[rows.start : rows.stop]}"
            queries.append((query, given))
    return queries


def without_partial_lock(statement: Statement, sql: str) -> str | None:
    """A query with FOR UPDATE OF leaves its other tables unlocked. Gives it with no lock."""
    if "of" not in statement.names or {"skip", "into", "delete", "set"} & statement.names:
        return None
    found = _PARTIAL_LOCK.search(sql)
    return sql[: found.start()] if found and len(statement.sources) > 1 else None


def outermost_write(sql: str, dialect: str) -> tuple[str, list[str]] | None:
    """The verb whose rows the driver counts, and the parts of its table's name.

    An INSERT that may update is an "upsert".
    """
    outer = [token for token in _tokens(sql, dialect) if not token.depth]
    words = [token.text for token in outer]
    verbs = ("select", "insert", "update", "delete", "replace", "merge")
    start = next((place for place, word in enumerate(words) if word in verbs), None)
    if start is None or words[0] not in (*verbs, "with") or (verb := words[start]) == "select":
        return None
    names: list[str] = []
    for token, after in pairwise([*outer[start + 1 :], outer[start]]):
        if token.text not in (*_MODIFIERS, "from", "abort", "fail", "rollback"):
            is_folded = dialect == "postgresql" and not token.text.startswith('"')
            names.append(token.text if is_folded else token.spelling)
            if after.text != ".":
                break
    is_upsert = verb == "insert" and (
        "update" in words or words[start + 2 : start + 3] == ["replace"]
    )
    return ("upsert" if is_upsert else verb, names) if names else None


def truncated(sql: str) -> str | None:
    """The tables of a TRUNCATE, as they are written."""
    found = _TRUNCATE.match(sql)
    return found[1] if found else None


def without_returning(sql: str, dialect: str) -> str:
    ends = (each for each in _tokens(sql, dialect) if each.text in ("returning", ";"))
    return sql[: next((each.start for each in ends if not each.depth), len(sql))]


def _tokens(sql: str, dialect: str) -> Iterator[_Token]:
    depth = 0
    for found in (_MYSQL_TOKEN if dialect in _MYSQL else _STANDARD_TOKEN).finditer(sql):
        if not found["skipped"]:
            text = '"' + found[0][1:-1] if found["quoted"] else found[0]
            depth -= text == ")"
            yield _Token(text.lower(), text.lstrip('"'), found.start(), depth)
            depth += text == "("


def _parse(sql: str, dialect: str) -> Statement:
    tokens = list(_tokens(_SCHEMA_TO_TRANSLATE.sub("", sql), dialect))
    words = [token.text for token in tokens]
    while words[-1:] == [";"]:
        words.pop()
    parts = each_of(sql, dialect)
    firsts = {word for before, word in pairwise([";", *words]) if before == ";"}
    changes, inserts = _written_tables(words)
    is_setting = any(_SETTING.match(part) or _CONFIG.search(part) for part in parts)
    is_read = firsts <= {"select", "with", "(", "table"} and not (changes or inserts or is_setting)
    is_read = is_read and bool(words) and not {"into", ";"} & set(words)
    is_locking = bool(_LOCKING & set(pairwise(words)))
    is_read = is_read and not is_locking
    is_copy = "select" in words and bool({"into", "create"} & set(words) or inserts)
    functions = _names([word for word, after in pairwise(words) if after == "("]) - _NO_FUNCTIONS
    return Statement(
        ending=next(filter(None, (ending_of(part, dialect) for part in parts)), None),
        names=_names(words),
        spellings=frozenset(each.spelling for each in tokens if not each.spelling.islower()),
        functions=functions,
        sources=_tables(["select", *words]),
        changes=changes,
        inserts=inserts,
        insert_columns=_insert_columns(words),
        assigns=_assigned_columns(words),
        deletes="delete" in words,
        is_call=bool(firsts & _CALLS),
        is_read=is_read,
        is_plain_read=is_read and _is_plain(words) and ";" not in sql,
        is_copy=is_copy and changes <= inserts and not is_locking and ";" not in words,
        is_volatile=bool(_CLOCKS & set(_upto(words, 0, "from")) or {"rand", "uuid"} & functions),
        takes_whole=_taken_whole(words),
        is_about_rows=firsts <= _ABOUT_ROWS and not is_setting,
        is_setting=is_setting,
        outlasts_transaction=any(_outlasts_transaction(part, dialect) for part in parts),
        savepoint=words[-1].lstrip('"') if words[:1] == ["savepoint"] else None,
        rolls_back_to=words[-1].lstrip('"') if words[:1] == ["rollback"] else None,
        releases=words[-1].lstrip('"') if words[:1] == ["release"] else None,
    )


_parse_once = lru_cache(1024)(_parse)


def _names(words: list[str]) -> frozenset[str]:
    return frozenset(word.lstrip('"') for word in words)


def _upto(words: list[str], start: int, *ends: str) -> list[str]:
    rest = (words[place] for place in range(start, len(words)))
    return list(takewhile(lambda word: word not in ends, rest))


def _tables(words: list[str]) -> frozenset[str]:
    """Those in the list that the words begin with, and after each FROM or JOIN."""
    tables: list[str] = []
    in_list, is_next = [True], True  # for each open bracket; whether a table's name comes next
    for word, after in pairwise([*words, ""]):
        if word == "(":
            in_list.append(is_next)
        elif word == ")":
            in_list, is_next = in_list[:-1] or [False], False
        elif word in _BEFORE_A_TABLE or (word == "using" and after != "("):
            in_list[-1] = is_next = True
        elif word in _AFTER_TABLES:
            in_list[-1] = is_next = False
        elif word == ",":
            is_next = in_list[-1]
        elif is_next and word not in _MODIFIERS and after != ".":
            tables.append(word)
            is_next = False
    return _names(tables)


def _written_tables(words: list[str]) -> tuple[frozenset[str], frozenset[str]]:
    """Those whose rows may be changed, and those that may get new rows."""
    changes: set[str] = set()
    inserts: set[str] = set()
    # Outside MERGE, THEN begins a statement in the IF of a trigger or a function.
    clauses = _BEFORE_A_CLAUSE | {"then"} if "merge" in words else _BEFORE_A_CLAUSE
    for place, (before, word) in enumerate(pairwise([";", *words]), 1):
        is_change = word in ("update", "delete") and before not in clauses
        if is_change or (before, word) == (";", "truncate"):
            changes |= _tables(_upto(words, place, "set", "where", "returning", ";")) - {"on", "of"}
        elif word in ("insert", "replace", "merge") and before not in clauses:
            tables = _tables(_upto(words, place, *_AFTER_TARGET)) - {"on"}
            inserts |= tables
            if {"update", "replace", "merge"} & set(words) - _called(words):
                changes |= tables
    return frozenset(changes), frozenset(inserts)


def _taken_whole(words: list[str]) -> frozenset[str]:
    tables: set[str] = set()
    for place, (before, word) in enumerate(pairwise([";", *words]), 1):
        if before == ";" and word in _TAKES_WHOLE_TABLE:
            target = _upto(words, place, *_AFTER_TARGET)
            kinds = [at for at, each in enumerate(target, 1) if each in ("table", "view")]
            tables |= _tables(target[kinds[0] :] if kinds else target)
    return frozenset(tables)


def _insert_columns(words: list[str]) -> frozenset[str] | None:
    if words.count("into") != 1:
        return None
    start = words.index("into")
    start += len(_upto(words, start, "(", "values", "select", "set"))
    columns = _upto(words, start + 1, ")")
    return (
        _names(columns) if words[start : start + 1] == ["("] and "select" not in columns else None
    )


def _called(words: list[str]) -> set[str]:
    """REPLACE is a statement, and also a function on text."""
    uses = [after for word, after in pairwise(words) if word == "replace"]
    return {"replace"} if all(after == "(" for after in uses) else set()


def _assigned_columns(words: list[str]) -> frozenset[str]:
    assigned: list[str] = []
    for place, (before, word) in enumerate(pairwise(["", *words]), 1):
        if word == "set" or (before, word) == ("key", "update"):
            depth, is_target = 0, True
            for each in words[place:]:
                depth += (each == "(") - (each == ")")
                if depth < 0 or (not depth and each in ("where", "from", "returning", ";")):
                    break
                if not depth and each in ("=", ","):
                    is_target = each == ","
                elif is_target:
                    assigned.append(each)
    return _names(assigned)


def _is_plain(words: list[str]) -> bool:
    if words.count("select") != 1 or words[0] != "select" or _HIDES_ROWS & set(words):
        return False
    columns = _upto(words, 1, "from")
    table = _upto(words, len(columns) + 2, *_AFTER_FROM)
    # A function among the columns may be an aggregate.
    return "(" not in columns and bool(table) and not {",", "("} & set(table)


def _outlasts_transaction(statement: str, dialect: str) -> bool:
    if calls := len(_CONFIG.findall(statement)):
        return calls > len(_LOCAL_CONFIG.findall(statement))
    is_local = dialect not in _MYSQL and _LOCAL_SETTING.match(statement)
    return bool(_SETTING.match(statement) and not is_local)
