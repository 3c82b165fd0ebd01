# Builds a PyTorch wheel on a machine with no GPU. From a directory that holds clones of pytorch and torchforge:
#   docker build -f torchforge/examples/docker/Dockerfile --output dist .
FROM python:3.15-trixie AS build
# The preset names the architecture, because there is no GPU to detect it from.
ARG PRESET=cu132-sm90

COPY torchforge /src/torchforge
RUN python -m venv /opt/forge && /opt/forge/bin/pip install /src/torchforge && python -m venv /opt/target
ENV PATH=/opt/forge/bin:$PATH VIRTUAL_ENV=/opt/target CCACHE_MAXSIZE=25G

COPY pytorch /src/pytorch
WORKDIR /src/pytorch
# With a forge.lock in the checkout, this installs exactly the packages that it lists.
RUN --mount=type=cache,target=/root/.cache/torchforge forge setup --preset "$PRESET" --yes
RUN --mount=type=cache,target=/root/.cache/ccache forge configure --preset "$PRESET" && forge wheel -o /dist

FROM scratch
COPY --from=build /dist /
