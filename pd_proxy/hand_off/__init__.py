"""Running the legs of one sequence, and the side channels that some connectors need."""
