FROM python:3.12.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY validators validators
COPY loadtest loadtest
RUN python -m venv /opt/toolsoak && /opt/toolsoak/bin/pip install --no-cache-dir .

FROM python:3.12.11-slim-bookworm
COPY --from=build /opt/toolsoak /opt/toolsoak
RUN useradd --uid 1000 --user-group --create-home toolsoak && install -d -o toolsoak -g toolsoak /app /app/runs
ENV PATH=/opt/toolsoak/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /app
USER 1000:1000
ENTRYPOINT ["toolsoak"]
CMD ["--help"]
