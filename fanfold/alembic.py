"""For an application's own Alembic, whose autogenerate would otherwise drop Fanfold's tables."""


def include_name(name: str | None, type_: str, parent_names: object = None) -> bool:
    """Pass it to `context.configure(include_name=...)` in env.py."""
    return not (type_ == "table" and (name or "").startswith("fanfold_"))
