# From the root of the checkout: docker build -f deploy/Dockerfile -t puna .
FROM python:3.15-slim AS build
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN python -m venv /opt/puna && /opt/puna/bin/pip install --no-cache-dir /source

FROM python:3.15-slim
COPY --from=build /opt/puna /opt/puna
RUN useradd --system --uid 11434 --create-home --home-dir /var/lib/puna puna
ENV PATH=/opt/puna/bin:$PATH \
    PUNA_HOST=0.0.0.0:11434 \
    PUNA_MODELS=/var/lib/puna/models \
    PUNA_CACHE=/var/lib/puna/cache
USER puna
VOLUME /var/lib/puna
EXPOSE 11434
HEALTHCHECK --interval=30s --start-period=30s \
    CMD ["python", "-c", "import urllib.request as web; web.build_opener(web.ProxyHandler({})).open('http://127.0.0.1:11434/health')"]
ENTRYPOINT ["puna"]
CMD ["serve"]
