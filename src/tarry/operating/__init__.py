"""What the command line and the web page share: an operator's questions and actions.

Nothing here needs the application's code. Answers are structs that `msgspec.to_builtins` turns
into JSON. Their text comes from users, so whoever shows it escapes it.
"""
