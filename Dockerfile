# The gateway for models behind an API. See docs/guides/gateway.md.
FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv /opt/guardrail \
    && /opt/guardrail/bin/pip install --no-cache-dir --constraint /source/constraints.txt \
        "/source[server,postgres,anthropic]"

FROM python:3.11-slim
RUN useradd --uid 10001 --create-home --home-dir /data guardrail
COPY --from=build /opt/guardrail /opt/guardrail
ENV PATH=/opt/guardrail/bin:$PATH
USER 10001
# Without GUARDRAIL_AUDIT_URL, the audit log is a file here.
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
ENTRYPOINT ["guardrail"]
CMD ["serve", "--policy", "openai", "--host", "0.0.0.0"]
