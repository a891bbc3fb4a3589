"""Support for pandas, whose objects cannot hold tracked values and so need stand-ins.

A *table* here is a Series, a DataFrame or an Index, and a *real* table is one of pandas's own.
"""
