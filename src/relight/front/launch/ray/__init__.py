"""Children on a Ray cluster. Ray places and watches them; their messages go over links of our own."""
