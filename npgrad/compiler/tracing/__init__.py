"""Running a function once to record its graph, and all else that it depends on."""
