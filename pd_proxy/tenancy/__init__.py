"""Who sends a request, what they may have, and what they have used."""
