"""Gathers waiting jobs into script calls, and keeps their deadlines."""

from ratekeeper_server.engine.engine import Engine
from ratekeeper_server.engine.job import PATIENCE, Backend, Job, Standing, outcomes_of

__all__ = ["PATIENCE", "Backend", "Engine", "Job", "Standing", "outcomes_of"]
