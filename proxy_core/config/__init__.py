"""How options are declared, and how their values are read from flags and environment variables."""
