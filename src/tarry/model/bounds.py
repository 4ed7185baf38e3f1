"""The size of every page, batch and cache in the engine.

Unlike `limits`, these refuse nothing: they only decide how work is cut up, and the engine must be
right for any value from 1. The simulation draws each of them at random.
"""

_MIB = 2**20

# One commit.
BATCH_REQUESTS = 1000
SMALL_BATCH_REQUESTS = 8
HALVED_REQUESTS = 64  # so many, coming at once to an idle distant store, make two commits
BATCH_BYTES = 4 * _MIB
LIGHT_BATCH_BYTES = 2**17  # a heavier one may take long to upload
FLUSH_STEPS = 1000  # that one flush starts
FLUSH_BYTES = 4 * _MIB  # of their arguments
TAKE_RUNS = 256
TAKE_STEPS = 256
ADMITTED_LIMITS = 128  # that a worker admits work for at a time
ADMITTED_WORK = 256  # for each of them
TICKS = 500
DELETED_RUNS = 100
OUTBOX_ENTRIES = 500
OUTBOX_VERDICTS = 10_000  # that the store keeps while a transaction has the outbox locked
STALLED_RUNS = 32  # that a worker tries at a time
EXPIRE_POSTS = 500
LOADED_EVENT_BYTES = 32 * _MIB  # past this, the large values in loaded events stay in the store
LARGE_VALUE_BYTES = 256
COPY_PAGE_BYTES = 4 * _MIB  # of such values, copied at a time
TABLE_PAGE_ROWS = 4096  # of a table that is read from end to end
STATEMENT_ROWS = 128  # on SQLite
CACHED_ROWS = 8000
MAIL_BESIDE_BYTES = 2**14  # an inbox this small is read along with its run

# One round trip of reads.
READS = 128
PAGED_READS = 8

# A run's log.
LOG_ROW_EVENTS = 256
LOG_ROW_BYTES = _MIB
LOG_PAGE_EVENTS = 2048
LOG_PAGE_BYTES = 4 * _MIB
SHARED_VALUE_BYTES = 2**13  # from this size, a value is kept beside the log
PIECE_BYTES = _MIB  # of such a value
SHORT_LOG_EVENTS = 64  # a log this short is loaded along with its run
SHORT_LOG_BYTES = 2**16

# A run's inbox.
INBOX_PAGE_MESSAGES = 256
INBOX_PAGE_BYTES = 4 * _MIB
INBOX_MESSAGES = 4096  # that an actor keeps in memory
INBOX_BYTES = 16 * _MIB
READ_AHEAD = 128  # payloads that a busy body is given before it asks for them
CARRIED_PAYLOADS = 128  # of one hook, that continue_as_new copies; more wait on the token

# A worker's memory.
QUEUED_RUNS = 5000  # whose bodies are kept for steps that wait in the store
ROUNDS = 20_000  # of turns, in which it remembers how far it has come

# Streams and listings.
STREAM_BUFFER_CHUNKS = 1000
STREAM_BUFFER_BYTES = _MIB
STREAM_PAGE_CHUNKS = 1000
STREAM_PAGE_BYTES = 4 * _MIB
LISTING_PAGE_RUNS = 1000
LISTING_PAGE_ROWS = 1000  # of schedules and limits
LISTING_ENDINGS = 100  # of failed runs, read together
