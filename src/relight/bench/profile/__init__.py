"""`relight bench profile`: how long an engine's steps take, for the planner."""
