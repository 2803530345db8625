"""Structured output: compiles grammars, and masks the tokens that they forbid."""
