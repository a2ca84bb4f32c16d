"""What some connectors exchange with the proxy besides the two legs."""
