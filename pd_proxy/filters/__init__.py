"""What happens to a reply on its way to the client. request/filters.py has their order."""
