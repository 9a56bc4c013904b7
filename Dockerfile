# docker build --build-arg ACCELERATOR=gpu -t resnet-trainer:gpu .   (or tpu, or cpu)
ARG ACCELERATOR=gpu
# Any image with Python 3.11 to 3.13 and its venv module. CUDA comes from the lock.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS package
WORKDIR /source
COPY setup.cfg pyproject.toml README.md ./
COPY data data
COPY gin gin
COPY trainer trainer
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --quiet --no-cache-dir --no-deps --prefix /package .

FROM ${BASE_IMAGE} AS dependencies
ARG ACCELERATOR
COPY requirements/${ACCELERATOR}.txt /tmp/lock.txt
# pip compiles the bytecode, which halves the time that importing TensorFlow takes.
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --quiet --no-cache-dir --no-deps --requirement /tmp/lock.txt

FROM ${BASE_IMAGE} AS as-cpu
ARG USER_ID=1000
USER ${USER_ID}

FROM ${BASE_IMAGE} AS as-gpu
# Without these, NCCL passes over InfiniBand and RoCE for TCP. Their versions follow the base's.
# hadolint ignore=DL3008
RUN if command -v apt-get; then \
        apt-get update --quiet \
        && apt-get install --quiet --yes --no-install-recommends libibverbs1 ibverbs-providers \
        && rm -rf /var/lib/apt/lists/*; \
    fi
# enroot, which runs Slurm's containers, adds no GPU unless the image asks.
ENV NVIDIA_VISIBLE_DEVICES=all
ARG USER_ID=1000
USER ${USER_ID}

# libtpu needs root to open the chips.
FROM ${BASE_IMAGE} AS as-tpu

# hadolint ignore=DL3006
FROM as-${ACCELERATOR}
ARG ACCELERATOR
COPY --from=dependencies /opt/venv /opt/venv
COPY --from=package /package /opt/venv
# HOME is writable for whichever --user the container is given.
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin \
    HOME=/tmp \
    RESNET_TRAINER_ACCELERATOR=${ACCELERATOR} \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /tmp
EXPOSE 6006
ENTRYPOINT ["resnet-trainer"]
CMD ["--help"]
