"""A JSON Schema of both rule forms, for editors."""

import json

from pydantic import TypeAdapter

from ratekeeper_server.rules.files.descriptor_spec import DescriptorFile
from ratekeeper_server.rules.files.limit_spec import LimitFile


def json_schema() -> str:
    schema = TypeAdapter(LimitFile | DescriptorFile).json_schema()
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return json.dumps({"$schema": dialect, **schema}, indent=2) + "\n"
