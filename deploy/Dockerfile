# Installs the wheel in dist/. See README.md.
FROM python:3.15.2-slim-trixie

# Kernels for any CPU, so that those compiled here serve on whichever machine runs the image.
ENV NUMBA_CPU_NAME=generic NUMBA_CACHE_DIR=/var/cache/gradvitals

# numba's cache goes by the sources' times, of which an image keeps only whole seconds.
RUN --mount=type=bind,source=dist,target=/dist \
    pip install --no-cache-dir /dist/gradvitals-*.whl \
    && touch -d 2020-01-01 /usr/local/lib/python3.15/site-packages/gradvitals_kernels/*.py \
    && useradd --uid 10001 --user-group --no-create-home gradvitals \
    && install -d -o gradvitals -g gradvitals -m 700 /var/lib/gradvitals /var/cache/gradvitals

USER 10001:10001
RUN python -c "import gradvitals_collector.server"

VOLUME /var/lib/gradvitals
EXPOSE 5557 9557
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9557/healthz', timeout=20)"]
ENTRYPOINT ["gradvitals", "collect", "--listen=tcp://0.0.0.0:5557", "--http=0.0.0.0:9557", "--state=/var/lib/gradvitals"]
