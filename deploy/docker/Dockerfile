# From the repository's root:
#   docker build -f deploy/docker/Dockerfile -t tensord .
#   docker build -f deploy/docker/Dockerfile -t tensord:cuda --build-arg VARIANT=cuda .
ARG BASE=debian:12-slim
ARG CUDA_TOOLKIT=nvidia/cuda:13.0.0-devel-ubuntu22.04
ARG VARIANT=cpu

FROM ${BASE} AS toolchain-cpu
COPY scripts/install-packages /tmp/
RUN /tmp/install-packages build package
ENV TENSORD_CUDA=OFF

# Only the build needs the Toolkit. At run time the daemon loads the driver that --gpus mounts.
FROM ${CUDA_TOOLKIT} AS toolkit
FROM toolchain-cpu AS toolchain-cuda
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
ENV TENSORD_CUDA=ON

FROM toolchain-${VARIANT} AS build
WORKDIR /src
COPY . .
RUN scripts/build-deb /packages -DTENSORD_CUDA="$TENSORD_CUDA"

FROM ${BASE}
COPY --from=build /packages /packages
# The ids are fixed, since they own the memory that outlives a container, and workers join the group.
RUN groupadd --gid 7411 tensord \
    && useradd --uid 7411 --gid tensord --no-create-home --shell /usr/sbin/nologin tensord \
    && apt-get update \
    && apt-get install --yes --no-install-recommends /packages/*.deb ca-certificates \
    && rm -rf /packages /var/lib/apt/lists/* \
    && install -d -o tensord -g tensord -m 0750 /run/tensord \
    && install -d -o tensord -g tensord -m 0700 /var/lib/tensord
USER 7411:7411
ENV TENSORD_SOCKET=/run/tensord/tensord.sock
# For the bundles that persist: mount a volume there. Unlike --data-dir, this yields to the
# configuration, and lets a daemon start that cannot write there.
ENV STATE_DIRECTORY=/var/lib/tensord
HEALTHCHECK --interval=10s --timeout=15s CMD ["tensorctl", "status"]
CMD ["tensord", "--config", "/etc/tensord/tensord.toml", "--group", "tensord"]
