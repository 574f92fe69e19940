"""Credentials for Redis from a file, which someone else renews."""

from pathlib import Path
from typing import Any

from redis.credentials import CredentialProvider

from ratekeeper_server.store.handshake import WrongSetUp


class CredentialFile(CredentialProvider):
    """Reads `PASSWORD` or `USER:PASSWORD` afresh for each connection, since tokens expire."""

    def __init__(self, path: str, user: str | None = None) -> None:
        """If there is a `user`, all of the file is the password."""
        self.path, self._user = Path(path), user

    def get_credentials(self) -> Any:
        """Return bytes, because a decoding error would quote the secret."""
        try:
            content = self.path.read_bytes().strip()
        except OSError as error:
            raise WrongSetUp(f"cannot read credentials in {self.path}: {error.strerror}") from None
        if not content:
            raise WrongSetUp(f"there are no credentials in {self.path}")
        return (self._user, content) if self._user else split_login(content)

    async def get_credentials_async(self) -> Any:
        return self.get_credentials()


def split_login(login: bytes) -> tuple[bytes, ...]:
    """Return AUTH's arguments for `PASSWORD`, `:PASSWORD` or `USER:PASSWORD`."""
    user, colon, password = login.partition(b":")
    return (user, password) if user and colon else (password or user,)
