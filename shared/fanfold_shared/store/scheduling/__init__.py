"""How runs come to exist: a schedule's slots, triggers and backfills."""
