"""Which engine has which record, and what is counted of their reports.

`dispatcher` is what the other packages call. `backlog` holds the unfinished samples, `router` chooses a replica for
each, and `placement` sends their records. A record gets a new id each time that it is submitted, so a late report does
nothing. After a crash, `quarantine` runs the requests that were present apart from each other, to find the one that
causes it. `disagg` routes for split serving.
"""
