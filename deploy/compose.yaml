# A scheduler, two workers and an S3 server, on a network of their own. Only the dashboard is published, on loopback.
#   export S3_SECRET=$(openssl rand -hex 16)
#   docker compose run --rm eadrm simulate s3://screens/demo.zarr --curves 1000000
#   docker compose run --rm eadrm fit s3://screens/demo.zarr --scheduler tcp://scheduler:8786
name: eadrm

x-eadrm: &eadrm
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    AWS_ENDPOINT_URL: http://objects:9000
    AWS_ACCESS_KEY_ID: eadrm
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?Set S3_SECRET to a random string}

services:
  objects:
    image: rclone/rclone:1
    command: [serve, s3, /data, --addr, ":9000"]
    environment:
      RCLONE_AUTH_KEY: '"eadrm,${S3_SECRET:?Set S3_SECRET to a random string}"'
    volumes: ["screens:/data/screens"] # each directory is a bucket

  scheduler:
    <<: *eadrm
    environment: {}
    command: [dask, scheduler]
    ports: ["127.0.0.1:8787:8787"]

  worker:
    <<: *eadrm
    command: [dask, worker, "tcp://scheduler:8786", --nthreads=2, --no-dashboard, "--dashboard-address=127.0.0.1:0"]
    depends_on: [objects, scheduler]
    deploy:
      replicas: 2

  eadrm:
    <<: *eadrm
    entrypoint: [eadrm]
    depends_on: [objects, worker]
    profiles: [command]

volumes:
  screens:
