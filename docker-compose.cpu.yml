# Without an NVIDIA GPU: docker compose -f docker-compose.yml -f docker-compose.cpu.yml up
services:
  inference:
    image: trunkline-inference-cpu
    build: { target: cpu }
    environment:
      CUDA_VISIBLE_DEVICES: "-1"
    deploy: !reset null
