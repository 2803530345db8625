"""`relight plan`: finds the layout with the best goodput, by driving the real scheduler in simulated time."""
