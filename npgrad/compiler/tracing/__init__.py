"""Runs a function once to record its graph, and to find everything else that it depends on.

The modules of this package use these terms:

outside object
    An object that existed before the traced call. The function reaches it through a global, a
    closure cell, an argument that is not an input, or another outside object.
watch
    To read part of an outside object now, and compare it again before each replay.
obstacle
    The reason why a function cannot be replayed at all. It is shown to the user, and calls the
    function "it". A trace that is only not ``reusable`` has no obstacle: the next may succeed.
"""
