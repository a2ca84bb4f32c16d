"""`--workers`: a supervisor, which has the ports and the files, and the workers that serve."""
