"""Stand-ins for the Redis that people rent: a real one behind a proxy, and odd certificates."""

import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hiredis
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from redis.crc import key_slot

from harness.proxy import FaultyProxy

Command = tuple[bytes, ...]


class ManagedProxy(FaultyProxy):
    """Refuses what providers refuse. Redis itself gives each answer, so they stay in order."""

    has_shards = False  # If so, a command's keys must share a slot.
    ignores_tags = False  # If so, no two keys share one.
    needs_keys = False  # If so, a script without keys is refused.
    info: bytes | None = None  # This takes the place of every INFO.
    script_error = b""  # This is the answer to SCRIPT LOAD, and to any script with a shebang.
    unknown: tuple[bytes, ...] = ()  # The provider has removed these commands.
    refusals = 0

    def _read(self, source: socket.socket, is_reply: bool) -> Iterator[bytes]:
        reader = hiredis.Reader()
        for data in super()._read(source, is_reply):
            if is_reply:
                yield data
                continue
            reader.feed(data)
            commands = iter(reader.gets, False)
            yield b"".join(hiredis.pack_command(self._replaced(tuple(each))) for each in commands)

    def _replaced(self, command: Command) -> Any:
        if command[0] == b"INFO" and self.info is not None:
            return b"ECHO", self.info
        if error := self._error(command):
            self.refusals += 1
            return b"EVAL", b"return {err = ARGV[1]}", b"0", error
        return command

    def _error(self, command: Command) -> bytes:
        name, keys = command[0], command[1:] if command[0] in (b"MGET", b"UNLINK") else ()
        if name.upper() in self.unknown:
            return b"ERR unknown command"
        if name in (b"EVAL", b"EVALSHA"):
            keys = command[3 : 3 + int(command[2])]
            if self.needs_keys and not keys:
                return b"ERR Lua scripts without any input keys are not supported."
        has_shebang = name == b"EVALSHA" or (name == b"EVAL" and command[1].startswith(b"#!"))
        if self.script_error and (has_shebang or name == b"SCRIPT"):
            return self.script_error
        slots = set(keys) if self.ignores_tags else set(map(key_slot, keys))
        if self.has_shards and len(slots) > 1:
            return b"CROSSSLOT Keys in request don't hash to the same slot"
        return b""


def write_bare_certificate(authority: trustme.CA, name: str, path: Path) -> None:
    """Write a key, and a certificate for this name that has no Authority Key Identifier."""
    issued = authority.issue_cert(name)
    model = x509.load_pem_x509_certificate(issued.cert_chain_pems[0].bytes())
    builder = x509.CertificateBuilder(
        model.issuer,
        model.subject,
        model.public_key(),
        model.serial_number,
        model.not_valid_before_utc,
        model.not_valid_after_utc,
        [e for e in model.extensions if not isinstance(e.value, x509.AuthorityKeyIdentifier)],
    )
    key: Any = serialization.load_pem_private_key(authority.private_key_pem.bytes(), None)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    path.write_bytes(issued.private_key_pem.bytes() + certificate)
