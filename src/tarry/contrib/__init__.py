"""tarry with other libraries. Each part needs its own library, and nothing else imports it."""
