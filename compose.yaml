# The gateway, with its audit log in PostgreSQL. See docs/guides/gateway.md.
services:
  gateway:
    build: .
    command: [serve, --policy, "${POLICY:-openai}", --host, 0.0.0.0]
    ports: ["127.0.0.1:8000:8000"]
    environment:
      GUARDRAIL_API_KEYS: ${GUARDRAIL_API_KEYS:?make a key with openssl rand -hex 24}
      GUARDRAIL_AUDIT_URL: postgresql://guardrail@db/guardrail
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
      # These are passed on if they are set.
      GUARDRAIL_ADMIN_KEY:
      GUARDRAIL_AUDIT_KEY:
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
      ANTHROPIC_API_KEY:
    # A folder, as a mounted file would not show an editor's saves.
    volumes: ["${POLICIES:-./policies}:/policies:ro"]
    depends_on:
      db: {condition: service_healthy}
    # Time for the requests in flight, one of which may escalate.
    stop_grace_period: 70s
    restart: unless-stopped

  db:
    image: postgres:15
    environment:
      POSTGRES_USER: guardrail
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes: ["audit:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, guardrail]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  audit:
