"""Turns the patterns of JSON Schema, which are ECMAScript's, into regexes that llguidance can enforce."""
