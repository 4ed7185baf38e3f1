"""Every request that the store takes, each with its rule. They serve both databases.

Rules are pure functions of the loaded rows, and never look inside a user's value.
"""
