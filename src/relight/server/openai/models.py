"""`GET /v1/models`."""

from fastapi import APIRouter, Response

from relight.front.adapters.registry import LoadedAdapter
from relight.server.encoding import Json, json_response
from relight.server.served import Served, ServedModel

router = APIRouter()


@router.get("/v1/models")
async def list_models(served: Served) -> Response:
    adapters = served.llm.adapters
    loras = dict.fromkeys(served.names, adapters.default) | adapters.named
    return json_response({"object": "list", "data": [_card(served, *each) for each in loras.items()]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, served: Served) -> Response:
    return json_response(_card(served, name or served.names[0], served.adapter_for(name)))


def _card(served: ServedModel, name: str, lora: LoadedAdapter | None) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": served.created,
        "owned_by": "relight",
        "root": lora.request.lora_path if lora else served.llm.options.model,
        "parent": lora.request.base_model_name or served.names[0] if lora else None,
        "max_model_len": served.llm.engine_info.max_model_len,
        "permission": [],
    }
