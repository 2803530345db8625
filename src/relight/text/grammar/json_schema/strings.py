"""Turns the keywords of a string into regexes that llguidance takes."""

from relight.text.grammar.json_schema.base import UnenforceableError, check_compiles
from relight.text.grammar.json_schema.formats import BASE64, format_pattern
from relight.text.grammar.regex.patterns import anchored, translate_pattern
from relight.text.grammar.regex.tree import PatternError

PATTERN_KEYWORDS = "pattern", "format", "contentEncoding"


def keyword_pattern(keyword: str, value: object, *, strict: bool) -> str | None:
    """Return the pattern that one of `PATTERN_KEYWORDS` amounts to, if it limits a string at all."""
    if not isinstance(value, str):
        raise UnenforceableError("it must be a string")
    if keyword == "format":
        return format_pattern(value, strict=strict)
    if keyword == "contentEncoding":
        return anchored(BASE64) if value == "base64" else None
    return value


def regexes_of(pattern: str) -> tuple[str, ...]:
    """Return regexes for llguidance, all of which a string must match."""
    try:
        return translate_pattern(pattern)
    except PatternError as error:
        try:  # pydantic's patterns are in Rust's syntax, whose flags and POSIX classes llguidance reads itself
            check_compiles({"type": "string", "pattern": pattern})
        except UnenforceableError:
            raise UnenforceableError(str(error)) from None
    return (pattern,)
