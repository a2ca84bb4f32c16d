"""Being a service: the HTTP server, the routes, the command line and the process."""
