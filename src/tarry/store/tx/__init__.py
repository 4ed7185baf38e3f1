"""One transaction: the rows that it has loaded, the rules' view of them, and its writes."""
