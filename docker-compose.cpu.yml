# Without an NVIDIA GPU: docker compose -f docker-compose.yml -f docker-compose.cpu.yml up
services:
  inference:
    image: trunkline-inference-cpu
    # Or compose would first look for that name on Docker Hub.
    pull_policy: build
    build: { target: cpu }
    environment:
      CUDA_VISIBLE_DEVICES: "-1"
    deploy: !reset null
