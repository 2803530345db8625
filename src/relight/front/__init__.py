"""The caller's side: it validates, holds every record, turns tokens into text, and never touches the device."""
