"""pandas. Its objects cannot hold tracked values, so a stand-in takes their place."""
