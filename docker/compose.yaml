# docker compose -f docker/compose.yaml run --rm train experiment=demo out=runs/first
name: lm-dynamics

x-common: &common
  image: lm-dynamics
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      - BASE_IMAGE # if unset, the Dockerfile's default
  user: ${HOST_USER:-1000:1000}
  init: true
  stop_grace_period: 5m # time to finish a probe and save
  shm_size: 2gb # several GPUs talk through it
  environment:
    - WANDB_API_KEY # passed on at run time, never built in
    - HF_TOKEN
  volumes:
    - ${DATA_DIR:-../data}:/workspace/data:ro
    - ${RUNS_DIR:-../runs}:/workspace/runs
    - cache:/cache
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]

services:
  train:
    <<: *common
    entrypoint: [lm-train]
  analyze:
    <<: *common
    entrypoint: [lm-analyze]
  check-gpu:
    <<: *common
    entrypoint: [env, PYTHONPATH=/opt/check, python, -m, benchmarks.gpu]

volumes:
  cache:
