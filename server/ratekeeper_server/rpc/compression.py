"""Decompresses requests, within a bound."""

import zlib


def gunzip(data: bytes, most: int) -> bytes:
    """Return the content, or one byte more than `most` if it is larger. Raises ValueError."""
    stream = zlib.decompressobj(16 + zlib.MAX_WBITS)
    try:
        content = stream.decompress(data, most + 1)
    except zlib.error as error:
        raise ValueError(f"not gzip: {error}") from None
    if len(content) <= most and (stream.unused_data or not stream.eof):
        raise ValueError("not one whole gzip stream")
    return content
