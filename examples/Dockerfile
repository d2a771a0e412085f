# The example trainers. From the repository's root, for CPUs or with `--build-arg DEVICE=cuda`:
#   docker build --file examples/Dockerfile --tag deltadeck-examples:0.3.0 .
ARG BASE=python:3.14-slim
FROM ${BASE}
ARG DEVICE=cpu
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1

# On a GPU, Triton (which comes with torch) builds its launchers when the Checkpointer is made. It
# needs a C compiler, Python.h (this base has it; Debian's Python needs python3-dev) and a folder
# that it can write to. Mount a volume there, and a restarted pod need not compile again.
ENV TRITON_CACHE_DIR=/var/cache/triton
RUN mkdir -p "$TRITON_CACHE_DIR" && chmod a+rwx "$TRITON_CACHE_DIR" \
    && if [ "$DEVICE" = cuda ]; then \
        apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
        && rm -r /var/lib/apt/lists/* && pip install torch==2.13.0 fbgemm-gpu==1.8.0; \
    else \
        pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu \
        && pip install fbgemm-gpu-cpu==1.8.0; \
    fi

# TorchRec's own list of dependencies asks for the CUDA build of FBGEMM.
RUN pip install torchdata pyre-extensions tensordict torchmetrics==1.0.3 tqdm \
    && pip install --no-deps torchrec==1.8.0

COPY . /src/
RUN pip install '/src[train]' && echo 'trainer:x:1000:1000::/tmp:/bin/sh' >> /etc/passwd

# Compiles the kernels now, or every restarted pod would spend seconds on it.
ENV NUMBA_CACHE_DIR=/var/cache/numba
RUN python -c 'import deltadeck.fingerprint.marking, deltadeck.train.checkpointer' \
    && chmod -R a+rwX "$NUMBA_CACHE_DIR"

WORKDIR /src
USER 1000:1000
