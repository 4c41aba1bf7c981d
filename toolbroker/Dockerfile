# Build from the checkout's root: docker build -f toolbroker/Dockerfile .
FROM node:24-slim AS node

FROM python:3.12-slim
# MCP servers come by npx or uvx, and many of them run git, in a workspace that another user owns.
RUN apt-get update && apt-get install -y --no-install-recommends git libstdc++6 && rm -rf /var/lib/apt/lists/* \
    && git config --system safe.directory '*'
COPY --from=node /usr/local/bin/node /usr/local/bin/
COPY --from=node /usr/local/lib/node_modules/npm /usr/local/lib/node_modules/npm
RUN ln -s ../lib/node_modules/npm/bin/npm-cli.js /usr/local/bin/npm \
    && ln -s ../lib/node_modules/npm/bin/npx-cli.js /usr/local/bin/npx \
    && npm config set --global update-notifier=false audit=false fund=false
RUN --mount=type=bind,target=/src \
    pip install --no-cache-dir --constraint /src/constraints.txt /src uv
RUN useradd --create-home --uid 10001 trunkline
# A new volume takes the owner of the folder that it covers.
RUN install -d -m 700 -o trunkline -g trunkline /home/trunkline /run/trunkline /workspace
USER 10001
WORKDIR /workspace
EXPOSE 8751
ENTRYPOINT ["trunkline", "toolbroker"]
