# Added to compose.yaml: the CUDA image, with all of this machine's GPUs. Needs the NVIDIA Container Toolkit.
services:
  shardline:
    image: shardline:0.1.0
    build:
      args:
        TORCH_INDEX: ""
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
