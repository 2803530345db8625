"""Which engine has which record, and what is counted of their reports."""
