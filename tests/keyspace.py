"""Looks at the keys that requests and commands have made."""

import redis


class WithoutMasks(redis.Redis):
    """Passes over the keys of masked values, which instances write in their own time."""

    def keys(self, pattern="*"):
        return [key for key in super().keys(pattern) if b"}:mask" not in key]

    def scan_iter(self, *arguments, **options):
        return (key for key in super().scan_iter(*arguments, **options) if b"}:mask" not in key)

    def dbsize(self):
        return len(self.keys())
