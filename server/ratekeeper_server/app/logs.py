"""The log, as text or as one JSON object on each line."""

import json
import logging
from datetime import UTC, datetime

from ratekeeper_server.control import audit


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # The keys are envoyproxy/ratelimit's, so that its users' pipelines go on working.
        return json.dumps(
            {
                "@timestamp": datetime.fromtimestamp(record.created, UTC).isoformat(),
                "level": record.levelname.lower(),
                "@message": super().format(record),
                **getattr(record, "fields", {}),
            }
        )


def set_up(level: str, form: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Json() if form == "json" else logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    )
    logging.basicConfig(handlers=[handler])
    logging.getLogger("ratekeeper_server").setLevel(level.upper())
    audit.log.setLevel(logging.INFO)  # An operator's change is logged whatever the level.
