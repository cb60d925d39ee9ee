"""The scan of a chain of fully connected layers with few levels, where a fault changes few neurons."""
