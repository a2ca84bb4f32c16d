"""The queues, and the policies that only the front door has."""
