"""A run: its folder, its record, its lock and its mirror. It knows nothing about models."""
