# Any Debian-based image with Python 3.14 or later and its venv module is supported.
ARG BASE=python:3.14-slim

FROM ${BASE} AS build
# The GPU variant: docker build --build-arg EXTRAS=files,cuda --target cuda .
ARG EXTRAS=files
COPY pyproject.toml README.md LICENSE NOTICE /source/
COPY service /source/service
RUN python3 -m venv /opt/pointserve \
    && /opt/pointserve/bin/pip install --no-cache-dir "/source[${EXTRAS}]" \
    && /opt/pointserve/bin/pip uninstall --yes pip
ENV PATH=/opt/pointserve/bin:$PATH
COPY deploy/image/ /opt/pointserve/bin/
RUN compile-kernels

FROM ${BASE} AS runtime
COPY --from=build /opt/pointserve /opt/pointserve
# Our tiles are the parallelism; OpenBLAS would start a thread for each core of the host.
ENV PATH=/opt/pointserve/bin:$PATH OPENBLAS_NUM_THREADS=1
# Without POINTSERVE_API_KEY, the service generates a key and prints it at startup.
ENV POINTSERVE_GENERATE_API_KEY=true POINTSERVE_HOST=0.0.0.0 POINTSERVE_PORT=8000
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["check-ready"]
ENTRYPOINT ["entrypoint"]
CMD ["serve"]

# torch's wheels contain the CUDA libraries, and the container runtime mounts the driver.
FROM runtime AS cuda
USER root
# Triton compiles a launcher with the C compiler, and each kernel at its first use.
RUN python -c 'import triton' \
    && apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TRITON_CACHE_DIR=/tmp/triton
USER 10001:10001

# The default target.
FROM runtime
