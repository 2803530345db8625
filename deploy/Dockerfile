# From the repository's root:  docker build -f deploy/Dockerfile -t relight .
# torch's wheels bring CUDA's libraries, and the container runtime brings the driver.
FROM debian:bookworm-slim

# Triton compiles its launchers at run time, with a C compiler and Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/relight/bin:$PATH PIP_NO_CACHE_DIR=1
# This is the release that the kernels have run with. Its layer is the large one, so it comes before the source.
ARG TORCH=torch==2.11.*
RUN python3 -m venv /opt/relight && pip install "$TORCH"

COPY pyproject.toml README.md LICENSE /usr/src/relight/
COPY src /usr/src/relight/src
RUN pip install "/usr/src/relight[otel]"

# Downloaded models, compiled kernels and the state folder all lie below this home, which should be a volume.
RUN useradd --uid 10001 --create-home --home-dir /var/lib/relight relight
ENV HOME=/var/lib/relight
# Some clusters mount the driver's libraries in this folder, and do not register them.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
WORKDIR /var/lib/relight
VOLUME /var/lib/relight

EXPOSE 8000
ENTRYPOINT ["relight", "serve", "--host", "0.0.0.0"]
