"""The intermediate representation: typed graphs, and what can be said of any of them."""
