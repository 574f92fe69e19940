"""What `serve` is told."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, kw_only=True)
class Settings:
    rules: tuple[Path, ...]
    redis: str
    redis_timeout: float
    max_delay: float
    data_dir: Path
    prefix: str
    secret: str
    grpc: Address
    http: Address
    envoy_headers: bool
    envoy_metadata: bool
