"""Connections and transactions, the same on PostgreSQL, MariaDB, MySQL and SQLite."""
