"""Keys that are the same in every process, unlike those of `hash`."""

import hashlib


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
