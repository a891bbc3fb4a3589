"""Values, primitives, the tape and the thread's context: what every other package builds on."""
