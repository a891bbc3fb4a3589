"""The intermediate representation: typed graphs, and the tools to check, show and run them."""
