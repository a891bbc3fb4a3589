"""Compiles a hot Python loop from its bytecode, and runs it in place of its iterations.

The modules of this package share these terms:

- The *translator* follows the loop's bytecode along every path and writes a native *program*.
- A *symbol* (``values.py``) represents a Python object during translation. A *state* is the symbols
  of one path.
- An *outside* object is one that exists before the loop. A *source* (``sources.py``) is the route
  to it, such as a variable and then an attribute. The *surroundings* are the objects that the
  sources lead to at one *entry*, that is, one run of the program.
- A *requirement* is a test of the surroundings that must pass before the program may run.
- A *hint* is something that an earlier translation or run has shown, such as that an int varies. It
  makes the next translation more general.
- A *column* (``columns.py``) is a buffer with one field of every item of a long list. A *table*
  (``tables.py``) is a list whose length changes in the loop, stored as columns.
- An *identity* is an int that takes the place of ``id()`` in native code.
- A *stand-in* (``stand_ins.py``) is here a Python version of a built-in function, which the
  translator can read.
"""
