# Untested: this file has never been built. See docs/service.md.
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY docs/model-card.md docs/
COPY src src
RUN python -m venv /opt/promptweir && /opt/promptweir/bin/pip install --no-cache-dir ".[postgres]"

FROM python:3.12-slim
COPY --from=build /opt/promptweir /opt/promptweir
RUN useradd --create-home --uid 10001 promptweir
USER 10001
WORKDIR /home/promptweir
ENV PATH=/opt/promptweir/bin:$PATH PROMPTWEIR_SERVE__HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/readyz')"]
ENTRYPOINT ["promptweir", "serve"]
