"""The backward pass, and the ``backward()`` style that runs it directly."""
