"""What happens when an attempt fails: another try, an ejection, or the release of its KV."""
