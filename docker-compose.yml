# Envoy on http://127.0.0.1:10000, asking two Ratekeeper instances that share one Redis.
x-ratekeeper: &ratekeeper
  build: .
  command: [ratekeeper, serve, /rules/shop.yaml, --redis, "redis://redis:6379"]
  volumes: ["./examples/rules:/rules:ro"]
  read_only: true
  depends_on: [redis]

services:
  redis:
    image: redis:7
    command: [redis-server, --appendonly, "yes", --maxmemory, 256mb, --maxmemory-policy, volatile-lru]
    volumes: ["counts:/data"]

  ratekeeper-1: *ratekeeper
  ratekeeper-2: *ratekeeper

  backend:
    image: python:3.15-slim
    command: [python, -m, http.server, "9000", --bind, 0.0.0.0, --directory, /site]
    init: true
    volumes: ["./deploy/compose/site:/site:ro"]

  envoy:
    image: envoyproxy/envoy:v1.40.2
    command: [envoy, --config-path, /config/envoy.yaml, --disable-hot-restart]
    volumes: ["./deploy/compose:/config:ro"]
    ports: ["127.0.0.1:10000:10000"]
    depends_on:
      backend: {condition: service_started}
      ratekeeper-1: {condition: service_healthy}
      ratekeeper-2: {condition: service_healthy}

volumes:
  counts:
