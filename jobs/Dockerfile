# An image that runs container.toml once. In the repository's root:
#   docker build -f jobs/Dockerfile -t bulkgen-shop .
#   docker run --rm --stop-timeout 180 --env-file shop.env -v "$PWD/syntic.key:/run/secrets/syntic:ro" bulkgen-shop
# shop.env sets SHOP_URL, HEARTBEAT_URL, CHAT_WEBHOOK_URL and the AWS_ variables, without quotes.
# User 10001 must be able to read syntic.key.

FROM python:3.11-slim

COPY pyproject.toml requirements-dev.txt README.md LICENSE /src/
COPY bulkgen /src/bulkgen
# As a constraint, the lock file pins the versions without installing the development tools.
RUN pip install --no-cache-dir --constraint /src/requirements-dev.txt "/src[s3]"

WORKDIR /job
COPY jobs/container.toml shop.toml
ENV STATE_DIR=/tmp
USER 10001:10001

# This form starts no shell, so bulkgen receives SIGTERM and can save the replies in flight before it stops.
ENTRYPOINT ["bulkgen"]
CMD ["run", "shop.toml", "--quiet"]
