# One image for the coordinator, the workers and Ray. From the repository's root:
#   docker build -f deploy/Dockerfile -t shardline:0.1.0 .
# For CPUs, add --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu
#
# torch's wheels bring CUDA's libraries and Triton brings its assembler, so no CUDA base image is needed.
FROM python:3.12-slim

# Triton compiles a C module at run time, with this base's Python headers. KubeRay's probes call wget.
# Without the verbs library and its drivers, NCCL ignores InfiniBand and RoCE.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# A layer of its own, so that a change to the source neither downloads nor pushes these gigabytes again.
ARG TORCH_INDEX=""
ARG TORCH="torch==2.14.1"
# That torch gets exactly Triton 3.8.0. A constraint installs nothing, so other builds keep their own Triton, or none.
RUN echo "triton>=3.6,<=3.8.0" > /opt/constraints.txt \
    && pip install --no-cache-dir --constraint /opt/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$TORCH"

RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir "/source[ray]"

RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp shardline \
    && install --directory --owner 10001 --group 10001 /cache

# Only /tmp and /cache are written to. torch asks for USER when the uid has no name.
ENV HOME=/tmp USER=shardline HF_HOME=/cache TRITON_CACHE_DIR=/cache/triton SHARDLINE_CACHE_DIR=/cache/shardline
# GKE mounts the driver here. NVIDIA_VISIBLE_DEVICES stays unset, or a container that asked for no GPU would get all.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility

USER 10001:10001
WORKDIR /tmp
EXPOSE 8000 50051
ENTRYPOINT ["shardline"]
CMD ["--help"]
