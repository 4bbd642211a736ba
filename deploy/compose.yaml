# docker compose --file deploy/compose.yaml up             on the CPU
# docker compose --file deploy/compose.yaml up gemm-gpu    with NVIDIA GPUs
name: gemm

x-server: &server
  image: gemm-service
  build: ..
  pull_policy: build
  ports:
    - "${GEMM_PUBLISH:-127.0.0.1:8000}:8000"
  environment:
    GEMM_API_KEY: "${GEMM_API_KEY:-}"
  volumes:
    - data:/data
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 60s
  restart: unless-stopped

services:
  gemm: *server

  gemm-gpu:
    <<: *server
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  data:
