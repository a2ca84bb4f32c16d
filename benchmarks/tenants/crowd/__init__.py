"""Chats beside every awkward kind of batch work at once, through real processes."""
