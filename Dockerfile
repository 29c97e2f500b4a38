# The server, on the CPU. docs/service.md says how to run it.
ARG PYTHON=3.13

FROM python:${PYTHON}-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ cmake ninja-build
RUN python -m venv /opt/visum
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY native native
COPY src src
ARG EXTRAS=serve,documents,video
# The kernels are built for every instruction set, so the image does not depend on the CPU that built it.
RUN /opt/visum/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python:${PYTHON}-slim
RUN useradd --uid 10001 --create-home visum && install --directory --owner visum --group visum /cache
COPY --from=build /opt/visum /opt/visum
ENV PATH=/opt/visum/bin:$PATH XDG_CACHE_HOME=/cache
USER 10001
WORKDIR /home/visum
# Downloads, and packed and quantised weights.
VOLUME /cache
EXPOSE 8080
# The first start may download models, and answers 503 until then.
HEALTHCHECK --start-period=30m --timeout=10s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
# A published port reaches the container's own address, not its loopback.
ENTRYPOINT ["visum", "serve", "--host", "0.0.0.0", "--port", "8080"]
