"""100 schemas as pydantic and Zod write them, and the judge of their replies."""

import json
import math
import sys
from pathlib import Path

import jsonschema_rs

from tests.support import pydantic_types

WRITTEN = pydantic_types.SCHEMAS | json.loads((Path(__file__).parents[1] / "text/zod/schemas.json").read_text())
# Its schema allows any number, whatever digits the type allows.
SAYS_LESS_THAN_ITS_TYPE = {"pydantic_money"}


def check_reply(text, schema, name=None):
    """Validate a reply by its schema, formats included, and by its pydantic type if `name` has one."""
    overflowed = []

    def finite(number):  # 1e999 is a number to JSON Schema, and infinite to Python
        if math.isinf(float(number)):
            overflowed.append(number)
        return max(-sys.float_info.max, min(float(number), sys.float_info.max))

    jsonschema_rs.validate(schema, json.loads(text, parse_float=finite), validate_formats=True)
    if name in pydantic_types.ADAPTERS and name not in SAYS_LESS_THAN_ITS_TYPE and not overflowed:
        pydantic_types.ADAPTERS[name].validate_json(text)
