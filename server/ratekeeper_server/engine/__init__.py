"""Gathers waiting requests into script calls, and keeps their deadlines."""

from ratekeeper_server.engine.engine import Engine
from ratekeeper_server.engine.job import PATIENCE, Job

__all__ = ["PATIENCE", "Engine", "Job"]
