"""From a prompt to records, and from an engine's reports to text."""
