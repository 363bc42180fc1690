"""`Rows`: walks a SQL table or select by a unique key."""
