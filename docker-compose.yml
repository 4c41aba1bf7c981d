# The three services on an NVIDIA GPU. docs/docker.md explains the variables, and the CPU override.
name: trunkline

x-service: &service
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Holds the service secret and the API key, which the first service to need them makes.
x-state: &state state:/home/trunkline/.local/state/trunkline

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 15s
  # The first start downloads the model.
  start_period: 1h

services:
  edge:
    <<: *service
    build: { context: ., dockerfile: edge/Dockerfile }
    command: ["--host=0.0.0.0", "--port=8750", "--toolbroker=toolbroker:8751", "--worker=inference:8752"]
    environment:
      TRUNKLINE_API_KEY: ${TRUNKLINE_API_KEY:-}
    ports: ["127.0.0.1:${TRUNKLINE_PORT:-8750}:8750"]
    volumes: [*state]
    depends_on: [toolbroker, inference]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -m, trunkline_cli.probe, "http://127.0.0.1:8750/health"]

  toolbroker:
    <<: *service
    build: { context: ., dockerfile: toolbroker/Dockerfile }
    command: ["--listen=0.0.0.0:8751"]
    volumes: [*state]
    healthcheck:
      <<: *healthcheck
      start_period: 30s
      test: [CMD, python, -m, trunkline_cli.probe, "127.0.0.1:8751"]

  inference:
    <<: *service
    build: { context: ., dockerfile: inference/Dockerfile, target: gpu }
    command: ["--listen=0.0.0.0:8752", "--model=${TRUNKLINE_MODEL:-}"]
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: [*state, "models:/home/trunkline/.cache/huggingface"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -m, trunkline_cli.probe, "127.0.0.1:8752"]

volumes:
  models:
  state:
