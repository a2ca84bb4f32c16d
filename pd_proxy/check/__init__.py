"""`POST /check`: small requests that use every member, and what they show."""
