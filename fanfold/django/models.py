"""Django tells only apps that have this module about a migration. The tables are Fanfold's own."""
