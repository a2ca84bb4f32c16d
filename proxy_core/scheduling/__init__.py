"""Which rank gets a request: the books, what is known of a prompt, and the policies. No I/O."""
