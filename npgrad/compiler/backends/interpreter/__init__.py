"""An interpreter for long runs of scalar and small-array operations."""
