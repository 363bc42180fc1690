"""The unit of work on SQLAlchemy: `ctx.db`, `ctx.session`, and the guard that watches them."""
