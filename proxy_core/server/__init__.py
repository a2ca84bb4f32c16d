"""What both proxies need to run as a service: the HTTP server, shared routes, and the process."""
