"""`POST /reset_prefix_cache`. It needs a flag, since any client can slow the others down with it."""

import logging

from fastapi import APIRouter, HTTPException, Response

from relight.server.encoding import json_response
from relight.server.served import Served

logger = logging.getLogger(__name__)

router = APIRouter()


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(served: Served) -> Response:
    """Keep later requests from reusing anything that earlier ones computed. Running requests go on undisturbed."""
    if not served.options.enable_reset_prefix_cache_endpoint:
        raise HTTPException(404, "this route needs --enable-reset-prefix-cache-endpoint")
    served.llm.forget_prefixes()
    logger.info("the prefix cache has been reset")
    return json_response({"success": True})
