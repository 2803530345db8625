"""Reads a file that a message carries, if it is text."""

import base64

TEXT_MEDIA_TYPES = "text/", "application/json", "application/xml", "application/yaml", "application/x-yaml"
ONLY_TEXT_FILES = (
    "only a text file in UTF-8 can be read, sent in file_data as a base64 data URL such as data:text/plain"
)


def file_text(filename: object, file_data: object) -> str | None:
    """Return the text that the model is shown for a file, or None if the file is not text that the request holds."""
    if not isinstance(file_data, str):
        return None
    header, _, encoded = file_data.partition(";base64,")
    if not header.removeprefix("data:").startswith(TEXT_MEDIA_TYPES) or header == file_data:
        return None
    try:
        text = base64.b64decode(encoded, validate=True).decode("utf-8-sig")
    except ValueError:
        return None
    return f"File: {filename}\n{text}" if filename else text
