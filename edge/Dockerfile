# Build from the checkout's root: docker build -f edge/Dockerfile .
FROM python:3.12-slim
RUN --mount=type=bind,target=/src \
    pip install --no-cache-dir --constraint /src/constraints.txt /src
RUN useradd --create-home --uid 10001 trunkline
# A new volume takes the owner of the folder that it covers.
RUN install -d -m 700 -o trunkline -g trunkline /run/trunkline
USER 10001
RUN install -d -m 700 /home/trunkline/.local/state/trunkline
EXPOSE 8750
ENTRYPOINT ["trunkline", "edge"]
