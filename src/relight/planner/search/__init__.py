"""Which layouts are simulated, and at which rates.

The candidates have every tensor size that divides the heads and fits a node, the shortest pipeline that holds the model
and a few longer ones, three step budgets, and every count of prefill instances. Step times alone give each kind of
instance a ceiling, and a kind is simulated apart only while a layout with it may be among the best. The finalists are
then simulated as servers, until a rate that passes and one that fails are within 5%. A large layout is simulated in
part, under its share of the rate.

A trace starts with the sequences of a steady state already running, and its first third is not judged. A rate fails if
waits grow by more than 2% of the time that passes, and none within 2% of the ceiling is recommended.
"""
