"""The pages of OpenAI's lists."""

from relight.server.encoding import Json


def list_page(items: list[Json], limit: int) -> Json:
    """Make a page of the first `limit` items. Any item past them says that there are more."""
    page = items[:limit]
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {"first_id": "", "last_id": ""}
    return {"object": "list", "data": page, **ends, "has_more": len(items) > limit}
