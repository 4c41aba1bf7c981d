# Build from the checkout's root: docker build -f toolbroker/Dockerfile .
FROM python:3.12-slim
RUN --mount=type=bind,target=/src \
    pip install --no-cache-dir --constraint /src/constraints.txt /src
# A new volume takes the owner of the folder that it covers.
RUN useradd --create-home --uid 10001 trunkline
USER 10001
RUN mkdir -p -m 700 /home/trunkline/.local/state/trunkline
EXPOSE 8751
ENTRYPOINT ["trunkline", "toolbroker"]
