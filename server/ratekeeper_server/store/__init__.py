"""Everything that knows Redis: connections, keys and the script's arguments."""
