"""`ctx.insert` and `ctx.update`. Only jobs that call them load this."""
