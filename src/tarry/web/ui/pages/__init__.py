"""What each page reads from the store, and what its forms change."""
