"""Everything that depends on a provider: profiles, HTTP, dialects, batch protocols, errors and prices.

A live request is encoded by its dialect (`chat.py` or `messages.py`) and sent by `Client.send` in `client.py`, which
returns a provider-neutral `Reply`. Batches go through `batch_openai.py` or `batch_anthropic.py`, and each of their
results becomes the same kind of `Reply`.

Errors are classified in `errors.py`: `classify_error` handles every error that a provider reports, live or in a batch.
Only network exceptions are classified elsewhere, by `Connection.classify_exception` and the client's timeout.

A price is applied in `prices.py`: `Prices` looks it up, and `calculate_cost` turns it and a reply's usage into dollars.

aiohttp is slow to import, so only `client.py`, `connection.py` and the batch modules may import it. Commands that send
nothing can then use the other modules and still start quickly.
"""
